#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    annal_fuzz::stored::frames(&annal_sim::Rng::steered(input));
});
