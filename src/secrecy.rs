//! Keeping this process's keys and passphrases off the disk. `annal_seal::Locked` and the allocator
//! do the rest.

use std::ffi::{CStr, CString};
use std::ptr::NonNull;

use annal_api::{NEW_PASSPHRASE_VARIABLE, PASSPHRASE_VARIABLE};
use rustix::process::{DumpableBehavior, Resource, Rlimit};

/// Call it first, before there are threads.
pub fn protect_process() {
    // The limit alone is ignored where cores are piped to a program, as with systemd-coredump and
    // apport. Neither call can fail with these arguments.
    let _ = rustix::process::setrlimit(
        Resource::Core,
        Rlimit {
            current: Some(0),
            maximum: Some(0),
        },
    );
    let _ = rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    for name in [PASSPHRASE_VARIABLE, NEW_PASSPHRASE_VARIABLE] {
        lock_variable(name);
    }
}

/// The standard library gives only copies, and it is the original that stays.
#[expect(unsafe_code)]
fn lock_variable(name: &str) {
    let name = CString::new(name).expect("a name has no zero");
    // SAFETY: nothing changes the environment meanwhile, and what getenv finds is a string that
    // ends with a zero.
    let value = unsafe {
        NonNull::new(libc::getenv(name.as_ptr())).map(|start| CStr::from_ptr(start.as_ptr()))
    };
    if let Some(value) = value {
        annal_seal::keep_out_of_swap(value.to_bytes());
    }
}
