//! Where credentials and authorities come from.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::front::{Act, Front, error};
use crate::support::Scratch;
use crate::support::team::Server;

const KEYS: &str = "aws_access_key_id = tester\naws_secret_access_key = tester-secret\n";

/// Scripts then have keys only from the files in `.aws`.
fn without_variables() -> (Scratch, Front) {
    let scratch = Scratch::new();
    let front = Front::new(&scratch);
    assert!(KEYS.contains(&front.minio.secret));
    scratch
        .variables
        .borrow_mut()
        .retain(|(name, _)| !name.contains("ACCESS_KEY"));
    scratch
        .variables
        .borrow_mut()
        .push(("HOME", scratch.path("").display().to_string()));
    scratch.sh("mkdir .aws");
    (scratch, front)
}

fn write(scratch: &Scratch, file: &str, text: &str) {
    std::fs::write(scratch.path(".aws").join(file), text).unwrap();
}

#[test]
fn a_mount_takes_up_new_keys_when_the_old_are_refused() {
    let (scratch, front) = without_variables();
    write(&scratch, "credentials", &format!("[default]\n{KEYS}"));
    scratch.sh("annal mount --create s3://bucket/v mnt");
    let is_signed_by_tester =
        |head: &str| head.contains("Credential=tester/") && head.contains("/s3/aws4_request");

    // The new keys come from MinIO's STS, and only after the sync has begun to wait for them.
    let refused = scratch.path("refused");
    front.set(move |head| {
        if is_signed_by_tester(head) {
            std::fs::write(&refused, "").unwrap();
            error(400, "ExpiredToken", "")
        } else {
            Act::Pass
        }
    });
    let role = "role_arn = arn:minio:iam:::role/unused\nsource_profile = source";
    write(
        &scratch,
        "next",
        &format!("[default]\n{role}\n[source]\n{KEYS}"),
    );
    scratch.sh(
        "echo 1 >mnt/f; sync mnt/f & until [ -e refused ]; do sleep 0.05; done; mv .aws/next \
         .aws/credentials; wait $!",
    );

    // These have not reached their stated expiry.
    write(&scratch, "credentials", &format!("[default]\n{KEYS}"));
    front.set(move |head| {
        if is_signed_by_tester(head) {
            Act::Pass
        } else {
            error(403, "AccessDenied", "")
        }
    });
    scratch.sh("echo 2 >>mnt/f; sync mnt/f; annal unmount mnt");
    assert_eq!(
        scratch.sh("elsewhere annal --volume s3://bucket/v export / | tar -xO f"),
        "1\n2"
    );
}

#[test]
fn keys_from_a_program_are_renewed_before_they_end() {
    let (scratch, _front) = without_variables();
    let program = r#"
        echo >>$TOP/runs
        printf '{"Version":1,"AccessKeyId":"tester","SecretAccessKey":"tester-secret","Expiration":"%s"}' $(date -ud '8 seconds' +%FT%TZ)"#;
    write(&scratch, "keys.sh", program);
    write(
        &scratch,
        "config",
        "[default]\ncredential_process = sh $TOP/.aws/keys.sh\n",
    );
    scratch.sh("annal mount --create s3://bucket/v mnt; rm runs");
    scratch.until("date >mnt/f; sync mnt/f; [ -e runs ]");
    scratch.sh("annal unmount mnt");
    write(&scratch, "keys.sh", "echo the vault is locked >&2; exit 1");
    scratch.refused("annal status s3://bucket/v", "the vault is locked");
}

#[test]
fn profiles_are_read_as_the_aws_command_reads_them() {
    let (scratch, _front) = without_variables();
    for text in [
        format!("[default]\n  {}", KEYS.replace('\n', "\n  ")),
        format!("\u{feff}[default] # the office\ns3 =\n    addressing_style = path\n{KEYS}"),
        format!(
            "[default]\r\n{}",
            KEYS.replace(" = ", ": ").replace('\n', "\r\n")
        ),
    ] {
        write(&scratch, "credentials", &text);
        scratch.refused("annal status s3://bucket/v", "s3://bucket/v is empty");
    }
    // mount(8) removes HOME.
    scratch.sh("echo root:x:0:0::$TOP:/bin/sh >passwd");
    scratch.refused(
        "unshare -m sh -c 'mount --bind passwd /etc/passwd && env -u HOME annal status \
         s3://bucket/v'",
        "is empty",
    );
    // A daemon leaves the folder that it was started in.
    scratch.sh(
        "mv .aws/credentials keys; AWS_SHARED_CREDENTIALS_FILE=keys annal mount --create \
         s3://bucket/v mnt; annal unmount mnt",
    );
    write(&scratch, "credentials", "[default]\n\ntester-secret\n");
    scratch.refused(
        "annal status s3://bucket/v",
        ".aws/credentials is not valid on line 3",
    );
    write(
        &scratch,
        "credentials",
        &format!("[default]\n{}", KEYS.replace("= tester\n", "= tést\n")),
    );
    scratch.refused("annal status s3://bucket/v", "is not ASCII");
}

/// The service here is the test's own, by `AWS_EC2_METADATA_SERVICE_ENDPOINT`.
#[test]
fn the_metadata_service_is_asked_only_on_request() {
    let (scratch, front) = without_variables();
    let asked = Arc::new(AtomicUsize::new(0));
    let counted = asked.clone();
    front.set(move |head| {
        let path = head.split(' ').nth(1).unwrap();
        if !path.starts_with("/latest/") {
            return Act::Pass;
        }
        counted.fetch_add(1, Ordering::Relaxed);
        let keys = r#"{"Code":"Success","AccessKeyId":"tester","SecretAccessKey":"tester-secret","Token":"","Expiration":"2100-01-01T00:00:00Z"}"#;
        Act::Answer(200, if path.ends_with("/role") { keys.into() } else { "role".into() })
    });
    scratch.refused("annal init s3://bucket/v", "no usable credentials");
    write(
        &scratch,
        "config",
        "[profile role]\nrole_arn = arn:minio:iam:::role/unused\n\
         credential_source = Ec2InstanceMetadata\n",
    );
    scratch.refused(
        "AWS_PROFILE=role annal init s3://bucket/v",
        "only with ?credentials=instance",
    );
    assert_eq!(asked.load(Ordering::Relaxed), 0);
    scratch.sh(
        "annal init 's3://bucket/v?credentials=instance'; AWS_PROFILE=role annal init \
         's3://bucket/w?credentials=instance'",
    );
    assert!(asked.load(Ordering::Relaxed) > 0);
}

#[test]
fn a_private_authority_is_trusted_and_plain_http_needs_none() {
    let (scratch, _front) = without_variables();
    write(&scratch, "credentials", &format!("[default]\n{KEYS}"));
    scratch.sh(
        "mkdir none; SSL_CERT_FILE=/dev/null SSL_CERT_DIR=none AWS_CA_BUNDLE=absent annal init \
         s3://bucket/v",
    );
    scratch
        .variables
        .borrow_mut()
        .push(("HOST", crate::support::cluster::own_host()));
    scratch.sh(r#"
        new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout $1 -out $2 -subj "/O=${1##*/}" "${@:3}"; }
        mkdir -p certs tls/bucket; new ca.key ca.pem
        new certs/private.key certs/public.crt -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:$HOST"#);
    let minio = "MINIO_UPDATE=off MINIO_BROWSER=off MINIO_ROOT_USER=tester \
         MINIO_ROOT_PASSWORD=tester-secret exec minio server --certs-dir certs --address \
         $HOST:19000 tls >minio.log 2>&1";
    let _server = Server(scratch.command("bash").args(["-c", minio]).spawn().unwrap());
    scratch
        .until("curl -sf --noproxy '*' --cacert ca.pem https://$HOST:19000/minio/health/cluster");
    let status =
        "no_proxy=$HOST NO_PROXY=$HOST annal status s3://bucket/v?endpoint=https://$HOST:19000";
    scratch.refused(status, "unknown authority");
    scratch.refused(
        &format!("AWS_CA_BUNDLE=ca.key {status}"),
        "ca.key holds no certificate",
    );
    scratch.refused(&format!("AWS_CA_BUNDLE=ca.pem {status}"), "is empty");
    scratch.refused(&format!("SSL_CERT_FILE=ca.pem {status}"), "is empty");
    write(&scratch, "config", "[default]\nca_bundle = ~/ca.pem\n");
    scratch.refused(
        &format!("SSL_CERT_FILE=/dev/null SSL_CERT_DIR=none {status}"),
        "is empty",
    );
}

/// The portal here is the test's own, by `AWS_ENDPOINT_URL`.
#[test]
fn keys_come_from_single_sign_on() {
    let (scratch, front) = without_variables();
    front.set(|head| {
        if !head.starts_with("GET /federation/credentials?") {
            return Act::Pass;
        }
        let asks = ["role_name=backup", "account_id=123", "x-amz-sso_bearer_token: signed-in"];
        assert!(asks.iter().all(|part| head.contains(part)), "{head}");
        let keys = r#"{"roleCredentials":{"accessKeyId":"tester","secretAccessKey":"tester-secret","sessionToken":"","expiration":4102444800000}}"#;
        Act::Answer(200, keys.into())
    });
    write(
        &scratch,
        "config",
        "[default]\nsso_session = work\nsso_account_id = 123\nsso_role_name = backup\n\
         [sso-session work]\nsso_region = us-east-1\nsso_start_url = https://portal.invalid/start\n",
    );
    scratch.refused("annal init s3://bucket/v", "no usable credentials");
    scratch.sh(r#"
        mkdir -p .aws/sso/cache; echo '{"accessToken":"signed-in","expiresAt":"2100-01-01T00:00:00Z"}' >.aws/sso/cache/$(printf work | sha1sum | cut -c-40).json
        annal init s3://bucket/v"#);
}
