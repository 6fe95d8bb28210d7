//! Going through names, contents and changes for whoever searches or watches. It knows no patterns,
//! and offers a caller only what they could have found by listing and reading.

mod feed;
mod growth;
mod names;
mod text;
mod trail;

pub use feed::Feed;
pub use names::Verdict;
pub use text::{Piece, Text, TextInfo};
pub use trail::Span;

/// A folder with more names of interest is taken in several sorted parts.
const SORTED_NAMES: usize = 1 << 16;
