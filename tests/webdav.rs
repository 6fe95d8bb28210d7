//! WebDAV with real clients, and what guards all of HTTP.

use crate::support::Scratch;
use crate::support::team::Team;

#[test]
fn litmus_passes() {
    let said = Team::with_gateways().sh(
        r#"TESTS="basic copymove props locks http" litmus "http://$HTTP/dav/team/" any "$TOKEN""#,
    );
    assert_eq!(said.matches("0 failed. 100.0%").count(), 5, "{said}");
    assert!(
        !said.contains("WARNING") && !said.contains("SKIPPED"),
        "{said}"
    );
}

#[test]
fn rclone_copies_a_tree_that_a_mount_then_sees_with_its_past() {
    Team::with_gateways().sh(r#"
        mkdir -p tree/'a b'/é; cp /usr/include/linux/a*.h tree; noise 5M >tree/big; : >tree/empty; echo odd >'tree/a b/é/<&%#?+".txt'
        export RCLONE_CONFIG=/dev/null RCLONE_WEBDAV_VENDOR=owncloud RCLONE_WEBDAV_URL=http://$HTTP/dav/team RCLONE_WEBDAV_BEARER_TOKEN=$TOKEN
        ls admin; rclone copy tree :webdav:tree; rclone check --download tree :webdav:tree; diff -r tree admin/tree
        cp tree/big first; noise 5M >tree/big; touch -d 2020-02-02 tree/big; rclone sync tree :webdav:tree; cmp tree/big admin/tree/big
        same "$(annal log admin/tree/big --json | wc -l)" 2
        dav GET /tree/big@@prev | cmp - first
        echo mounted >admin/tree/empty; same "$(dav GET /tree/empty)" mounted
        same "$(dav GET /tree/empty -r 2-4)$(dav GET /tree/empty -r -3)" unted; answers 416 GET /tree/empty -r 8-
        answers 204 COPY /tree/big@@v1 -H "Destination: /dav/team/tree/big"; cmp first admin/tree/big
        answers 403 PUT /tree/big@@v1 -T first; answers 403 DELETE /tree/big@@v1; answers 403 MOVE /tree/big@@v1 -H "Destination: /dav/team/x"
        annal audit admin --json | grep '"user":"share:' | grep -c tree/big
    "#);
}

#[test]
fn office_gnome_and_rclone_get_what_they_ask_for() {
    Team::with_gateways().sh(r#"
        curl -sSI -H 'Authorization: Bearer' "http://$HTTP/dav/team/a.docx" >got; grep '^HTTP/1.1 401' got; grep -i '^www-authenticate: basic' got
        curl -sS -u "any:$TOKEN" -X PROPFIND -H 'Depth: 1' "http://$HTTP/dav/" >got; grep '<D:href>/dav/team/<' got

        tag() { dav GET /f -i | grep -ioP '^etag: \K".*"'; }
        set_property() { answers 207 PROPPATCH /f -d "<propertyupdate xmlns='DAV:'><set><prop>$1</prop></set></propertyupdate>"; }
        answers 201 PUT /f -d one; first=$(tag); set_property '<colour xmlns="urn:x">red</colour>'
        set_property '<Win32LastModifiedTime xmlns="urn:schemas-microsoft-com:">Sun, 02 Feb 2020 00:00:00 GMT</Win32LastModifiedTime>'
        chmod 640 admin/f; same "$(tag) $(stat -c %Y admin/f)" "$first 1580601600"
        answers 204 PUT /f -d two -H "If-Match: $first" -H 'X-OC-Mtime: 1580601600'; answers 412 PUT /f -d old -H "If-Match: $first"
        second=$(tag); printf six | dd of=admin/f conv=notrunc; touch -d @1580601600 admin/f; third=$(tag); [ "$third" != "$second" ]

        set_property '<lastmodified>1614729600</lastmodified>'; same $(stat -c %Y admin/f) 1614729600
        iconv -t utf-16 <<<'<propfind xmlns="DAV:"><allprop/></propfind>' >wide; answers 207 PROPFIND /f -H 'Depth: 0' --data-binary @wide

        for target in '/dav/team/f#1' '/dav/team/f?1'; do answers 400 DELETE '' --request-target "$target"; done
        answers 502 MOVE /f -H 'Destination: http://other.example/dav/team/g'; same "$(cat admin/f)" six
    "#);
}

#[test]
fn nothing_is_lost_to_a_request_that_goes_wrong() {
    let mut team = Team::with_gateways();
    team.sh(r#"
        mkdir -p admin/a/b; echo old >admin/a/b/f; ln admin/a/b/f admin/link; noise 3M >new
        for name in a/b/f a/b/fresh; do
            { printf 'PUT /dav/team/%s HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer %s\r\nContent-Length: 9999999\r\n\r\n' $name "$TOKEN"; cat new; } >/dev/tcp/${HTTP/:/\/}
        done
        answers 400 PUT /a/b/f -H 'X-Expected-Entity-Length: 9' -d x; answers 412 PUT /a/b/f -H 'If-Match: "other"' -d x
        answers 403 MOVE /a/b -H 'Destination: /dav/team/a'; answers 403 MOVE /a -H 'Destination: /dav/team/a/b/c'
        answers 403 COPY /a -H 'Destination: /dav/team/'; answers 405 DELETE /; answers 403 MOVE /a -H 'Destination: /dav/teamster/a'
        answers 400 PROPFIND / -d "$(printf '<a>%.0s' {1..9000})"; answers 413 PROPFIND / --data-binary @new
        answers 400 PROPFIND / -d '<!DOCTYPE a [<!ENTITY b "c">]><propfind xmlns="DAV:">&b;</propfind>'
        answers 414 GET "/$(printf 'a/%.0s' {1..3000})"
        answers 400 PROPFIND / -d "<propfind xmlns='DAV:' xmlns:a='$(printf '>%.0s' {1..9000})'/>"; answers 403 PROPFIND /
        noise 64M >admin/long; (dav GET /long && echo whole >&3) 3>verdict | { head -c 1 >/dev/null; echo x | dd of=admin/long conv=notrunc; cat >/dev/null; } || true
        silent cat verdict
        same "$(cat admin/a/b/f; ls admin/a/b)" $'old\nf'
        answers 204 PUT /a/b/f -T new
    "#);
    team.stop("KILL");
    team.start();
    team.sh("dav GET /link | cmp - new");
}

#[test]
fn a_token_opens_only_what_it_was_given_for_as_long_as_it_stands() {
    Team::with_gateways().sh(r#"
        mkdir -p admin/open/sub; echo secret >admin/hidden; echo one >admin/open/f; echo two >admin/open/f
        ln -s ../hidden admin/open/out; ln -s .. admin/open/up
        whole=$TOKEN; TOKEN=$(annal share admin/open --no-history)
        same "$(dav GET /f)" two
        for path in /hidden /out /up/hidden /f@@v1 /..@@1s/hidden /.@@all/f; do answers 404 GET $path; done
        for path in /../hidden /%2e%2e/hidden /sub/..%2f..%2fhidden; do answers 400 GET $path; done
        same "$(dav PROPFIND / -H 'Depth: 1' | grep -oP '<D:href>\K[^<]*' | sort | xargs)" '/dav/team/ /dav/team/f /dav/team/sub/'
        lock='<lockinfo xmlns="DAV:"><lockscope><exclusive/></lockscope><locktype><write/></locktype></lockinfo>'
        answers 403 PUT /f -d x; answers 403 DELETE /f; answers 403 MKCOL /new; answers 403 LOCK /f -d "$lock"; answers 403 LOCK /sub -d "$lock"
        api() { curl -sS -H "Authorization: Bearer $TOKEN" "http://$HTTP/api/$1" "${@:2}"; }
        same "$(api 'grep?words=secret&typos=1&history=0')" '{"end":true}'
        api 'grep?words=one&typos=0&history=1' | grep 'does not open the past'; api kept | grep error; api status | grep '"stores":\[\]'
        annal share revoke admin "$TOKEN"; answers 401 GET /f; dav GET /f | grep revoked
        sleep 1; TOKEN=nonsense answers 401 GET /f; annal audit admin | grep 'not a token'

        mkdir admin/open/shut; annal acl set admin/open/shut guest none; annal acl set admin/open/f guest r; enter guest; echo kept >guest/open/sub/f
        TOKEN=$(annal share guest/open --rights rw)
        answers 403 MOVE /f -H 'Destination: /dav/team/sub'; same "$(dav GET /sub/f)" kept
        curl -sS -b "annal=$TOKEN" "http://$HTTP/raw/1" | tar -xO --wildcards '*LEFT-OUT*' | grep '^shut: '

        TOKEN=$(annal share admin/open --rights rw)
        taken=$(TOKEN=$whole dav LOCK /open/f -d "$lock" -H 'Timeout: Second-3' | grep -oP 'opaquelocktoken:[^<]*')
        answers 423 PUT /f -d x -H "If: (<$taken>)"; answers 403 UNLOCK /f -H "Lock-Token: <$taken>"
        sleep 3; answers 204 PUT /f -d x
    "#);
}

#[test]
fn other_sites_and_hostile_files_get_nowhere() {
    Team::with_gateways().sh(r#"
        curl -sS -u "any:$TOKEN" "http://$HTTP/metrics" >metrics
        name=$'x\r\nSet-Cookie: a=b.html'; echo '<script>alert(1)</script>' | tee "admin/$name" admin/a.js >admin/a.svg
        for path in /x%0D%0ASet-Cookie:%20a=b.html /a.js; do
            dav GET $path -i >got; grep -i '^content-type: application/octet-stream' got; exits 1 grep -i ^set-cookie got
        done
        dav GET /a.svg -i | grep -i '^content-security-policy: sandbox'
        answers 421 GET /a.js -H 'Host: evil.example'; answers 200 GET /a.js -H 'Host: localhost:1'
        answers 403 PUT /b -d x -H 'Origin: http://evil.example'; answers 403 GET /a.js -H 'Origin: null'
        answers 403 GET /a.js -H 'Sec-Fetch-Site: same-site'; answers 200 GET /a.js -H "Origin: http://$HTTP"
        code() { curl -sS -o /dev/null -w '%{http_code}' "http://$HTTP$1" "${@:2}"; }
        for path in /dav/team/a.js /api/about /raw/1/a.js /metrics; do same "$(code $path)" 401; done
        same "$(code /raw/1/a.js -b "annal=$TOKEN") $(code /api/about -b "annal=$TOKEN") $(code /dav/team/a.js -b "annal=$TOKEN" -X DELETE)" '200 401 401'
        same "$(curl -sS "http://$HTTP/health")" ok
        grep -Fx 'annal_health{volume="team",state="ok"} 1' metrics; grep -Fx 'annal_store_up{volume="team",store="1"} 1' metrics
        exits 1 grep '^annal_free_bytes.* 0$' metrics; exits 1 grep -vE '^(# (HELP|TYPE) .*|[a-z_]+\{[^}]*\} [0-9]+)$' metrics
        for _ in {1..300}; do exec {idle}<>/dev/tcp/${HTTP/:/\/}; done; answers 200 GET /a.js
    "#);
}

#[test]
fn other_machines_are_let_in_only_with_tls_or_leave() {
    let scratch = Scratch::new();
    scratch.sh(
        "annal init store; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
         -keyout key -out cert -subj /CN=files.example -addext subjectAltName=DNS:files.example",
    );
    scratch.refused(
        "annal serve team=store --http 0.0.0.0:0",
        "tokens in the clear",
    );
    scratch.refused("annal web store --listen 0.0.0.0:0", "tokens in the clear");
    scratch.refused(
        "annal serve team=store --nfs 0.0.0.0:0",
        "cannot prove who is calling",
    );
    scratch.refused(
        "annal serve team=store --9p 127.0.0.1:0",
        "strangers have no rights",
    );
    scratch.refused(
        "annal serve team=store --9p 127.0.0.1:0 --as nobody",
        "no user named",
    );
    scratch.refused(
        "annal serve team=store --http 127.0.0.1:0 --tls-cert key --tls-key key",
        "no PEM certificate",
    );
    let (_server, urls) = scratch.serve(
        "serve team=store --http 127.0.0.1:0 --tls-cert cert --tls-key key",
        1,
    );
    let address = urls[0].split('/').nth(2).unwrap();
    assert_eq!(
        scratch.sh(&format!(
            "curl -sS --noproxy '*' --cacert cert --connect-to ::{address} \
                 https://files.example/health"
        )),
        "ok"
    );
}

#[test]
fn web_works_wherever_the_volume_is() {
    let team = Team::new();
    team.sh("mkdir mnt again; annal init local; annal mount local mnt; annal init alone");
    for (target, name, seen) in [
        ("mnt", "mnt", "mnt"),
        ("admin", "admin", "admin"),
        ("store", "store", "admin"),
        ("alone", "alone", ""),
    ] {
        let (server, urls) = team.serve(&format!("web {target}"), 1);
        let (site, token) = urls[0].split_once("/#/?token=").unwrap();
        team.sh(&format!(
            r#"
            ask() {{ curl -sSf -u any:{token} {site}"$@"; }}
            [ -z "{seen}" ] || {{ rm -f {seen}/f; exits 1 cat {seen}/f; }}
            for text in one two; do
                ask /dav/{name}/f -X PUT -d "$text {target}"
                [ -z "{seen}" ] || same "$(cat {seen}/f)" "$text {target}"
            done
            same "$(ask /dav/{name}/f@@prev)" 'one {target}'; ask '/api/versions?path=/f' | grep -c version
            same "$(curl -so /dev/null -w '%{{http_code}}' -u any:0 {site}/api/about)" 401
            kill {}"#,
            server.0.id()
        ));
        team.until(&format!("exits 7 curl -s {site}/health"));
        team.until(&format!("grep -q zombie /proc/{}/status", server.0.id()));
    }
    team.sh("annal mount alone again; same \"$(cat again/f)\" 'two alone'");
}
