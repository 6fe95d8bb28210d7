#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    annal_fuzz::given::words(input);
});
