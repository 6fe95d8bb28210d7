#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    assert!(annal_fuzz::wire::to_server(input));
});
