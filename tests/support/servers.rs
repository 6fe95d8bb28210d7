//! Real S3 servers on loopback, each for one test.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use super::Scratch;

pub struct Server {
    process: Child,
    pub endpoint: String,
    pub key: String,
    pub secret: String,
}

fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .to_string()
}

impl Server {
    fn start(
        scratch: &Scratch,
        command: &mut Command,
        address: &str,
        (key, secret): (String, String),
    ) -> Self {
        let process = command
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .expect("scripts/setup installs the server");
        let server = Self {
            process,
            endpoint: format!("http://{address}"),
            key,
            secret,
        };
        scratch.variables.borrow_mut().extend([
            ("AWS_ENDPOINT_URL", server.endpoint.clone()),
            ("AWS_ACCESS_KEY_ID", server.key.clone()),
            ("AWS_SECRET_ACCESS_KEY", server.secret.clone()),
            ("NO_PROXY", "127.0.0.1".into()),
            ("SERVER", server.process.id().to_string()),
        ]);
        server
    }

    /// With one bucket, `bucket`. The scratch folder's scripts then reach it, and have its process
    /// in `$SERVER`.
    pub fn minio(scratch: &Scratch) -> Self {
        let address = free_address();
        let mut command = scratch.command("minio");
        std::fs::create_dir_all(scratch.path("minio/bucket")).unwrap();
        command
            .args(["server", "--address", &address, "minio"])
            .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]);
        command.envs([
            ("MINIO_ROOT_USER", "tester"),
            ("MINIO_ROOT_PASSWORD", "tester-secret"),
        ]);
        let server = Self::start(
            scratch,
            &mut command,
            &address,
            ("tester".into(), "tester-secret".into()),
        );
        scratch.until(&format!(
            "curl -sf --noproxy '*' http://{address}/minio/health/cluster"
        ));
        server
    }

    /// A server that ignores create-if-absent.
    pub fn garage(scratch: &Scratch) -> Self {
        let address = free_address();
        let rpc = free_address();
        let secret = "ab".repeat(32);
        let config = format!(
            "metadata_dir = 'garage-meta'\ndata_dir = 'garage-data'\nreplication_factor = 1\n\
             db_engine = 'sqlite'\nrpc_bind_addr = '{rpc}'\nrpc_public_addr = '{rpc}'\n\
             rpc_secret = '{secret}'\n[s3_api]\ns3_region = 'us-east-1'\n\
             api_bind_addr = '{address}'\n"
        );
        std::fs::write(scratch.path("garage.toml"), config).unwrap();
        scratch
            .variables
            .borrow_mut()
            .push(("GARAGE_CONFIG_FILE", "garage.toml".into()));
        let server = Self::start(
            scratch,
            scratch.command("garage").arg("server"),
            &address,
            (format!("GK{}", "cd".repeat(12)), secret),
        );
        scratch.until("garage status");
        scratch.sh(r#"
            garage layout assign -z here -c 1G "$(garage node id -q | cut -d@ -f1)"; garage layout apply --version 1; garage bucket create bucket
            garage key import --yes $AWS_ACCESS_KEY_ID $AWS_SECRET_ACCESS_KEY; garage bucket allow --read --write bucket --key $AWS_ACCESS_KEY_ID"#);
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and(self.process.wait());
    }
}
