//! `annal grep` on ordinary files.

use crate::support::Scratch;

#[test]
fn with_no_errors_it_prints_what_grep_does() {
    Scratch::new().sh(r#"
        mkdir -p d/sub; cp /usr/include/linux/{fs,elf}.h d; cat /usr/include/linux/*.h >d/sub/all.h
        printf 'one define\r\nDefine two\0\nlast define' >d/sub/binary; printf 'no end define' >d/unended; ln -s fs.h d/link
        printf 'struct\r\nunion\n' >patterns; tr -d '\r' <patterns >plain
        like() { local own=0 theirs=0; annal grep "$@" >own 2>own.err || own=$?; grep -E "${@/#patterns/plain}" >theirs 2>their.err || theirs=$?
            cmp own theirs && same "$own $(wc -l <own.err)" "$theirs $(wc -l <their.err)" || same "$*" "like grep"; }
        files=(d/elf.h d/fs.h d/sub/all.h d/sub/binary d/unended)
        for flags in -n -c -l -L -hi -w -vc -on -q '-nA2 -B1' '-C3 -m4' -C0 -aH '-Zl' '--color=always -n' '-a -m1 -c'; do
            for pattern in define 'FS_[A-Z]+_FL|^$' 'nowhere at all'; do like $flags "$pattern" "${files[@]}"; done
        done
        like -x '' d/fs.h; like -e '\*/' -e -1 d/fs.h; like -f patterns d/sub/all.h; like define missing d/fs.h; like -s define missing
        like -q define missing d/fs.h; like -v '' d/fs.h; like -f /dev/null d/fs.h
        same "$(annal grep -l define d)" "$(printf '%s\n' "${files[@]}")"
        same "$(cd d; annal grep -rc --include '*.h' --exclude 'e*' --exclude-dir sub define)" "fs.h:$(grep -c define d/fs.h)"
        exits 2 annal grep define d >d/out 2>said; grep 'd/out: it is also the output' said
        annal grep . d/sub/all.h 2>said | head -1; silent cat said"#);
}

#[test]
fn errors_records_and_streams() {
    let scratch = Scratch::new();
    scratch.sh(r#"
        printf 'colour\ncolor\ncollar\n' >words
        same "$(annal grep -n2 kolor words | xargs)" "1:colour 2:color"; same "$(annal grep --best kolor - words <words | xargs)" "(standard input):color words:color"
        exits 1 annal grep -1 --best kolxr words; same "$(annal grep -2 -S2 -D2 -o kolor words)" color
        same "$(printf 'a b\n\nb\nc\n\nb\na\n' | annal grep -d '$$' -c 'a;b')" 2
        printf 'école\r\n' | iconv -t utf-16 >wide; printf '\xef\xbb\xbfECOLE\r\n' >patterns; same "$(annal grep -1xic -f patterns wide)" 1
        coproc live { annal grep -1 lantern; }; echo lantrn >&${live[1]}; read -t 60 -u ${live[0]} line; same $line lantrn
        printf 'a\033]0;title\007\tb\n' >hostile; script -qec 'annal grep --color=never title hostile' /dev/null | grep -F 'a\u{1b}]0;title\u{7}	b'"#);
    let found = &scratch.json("annal grep -2 kolor words")[0];
    assert_eq!(
        found.to_string(),
        r#"{"context":false,"errors":2,"line":1,"path":"words","text":"colour","time":null,"version":null}"#
    );
    for (command, cause) in [
        (
            "annal grep 'f(x' words",
            "unclosed group, at character 2 of `f(x`",
        ),
        ("annal grep -d '(' a words", "in the delimiter"),
        ("annal grep", "no pattern"),
        ("annal grep -f /dev/zero words", "larger than 4 MiB"),
        ("annal grep --history a words", "not inside an annal mount"),
    ] {
        scratch.refused(command, cause);
    }
    scratch.sh("fails 'hint: -F' annal grep 'return;' words");
}
