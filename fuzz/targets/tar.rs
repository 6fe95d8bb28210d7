#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    annal_fuzz::given::tar(input);
});
