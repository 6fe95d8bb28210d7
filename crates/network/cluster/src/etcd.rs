//! The few calls of etcd's JSON gateway that a cluster needs. The `etcd-client` crate takes
//! `protoc` to build.
//!
//! The gateway writes bytes in base64 and numbers as strings, and leaves out what is false or zero.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use data_encoding::BASE64;
use parking_lot::Mutex;
use serde_json::{Value, json};
use url::Url;

use crate::{Error, Result};

/// For each endpoint. A member that has lost its quorum keeps a call waiting.
const ANSWER_WITHIN: Duration = Duration::from_secs(1);
/// For the calls that are not repeated by the second.
const PATIENCE: Duration = Duration::from_secs(3);
const MAX_ANSWER_BYTES: usize = 32 << 20;
// gRPC's codes.
const NOT_FOUND: i64 = 5;
const INVALID_ARGUMENT: i64 = 3;
const UNAVAILABLE: i64 = 14;
const FINAL: [i64; 4] = [INVALID_ARGUMENT, NOT_FOUND, 7, 16];

/// How to reach etcd.
#[derive(Default)]
pub struct Access {
    pub endpoints: Vec<String>,
    /// In PEM: the authorities to trust instead of the system's.
    pub authorities: Option<Vec<u8>>,
    /// In PEM: a client's certificate and its key.
    pub certificate: Option<Vec<u8>>,
    /// A user and a password.
    pub login: Option<(String, String)>,
}

pub struct Etcd {
    endpoints: Vec<Url>,
    /// The one to try first.
    current: AtomicUsize,
    login: Option<(String, String)>,
    token: Mutex<Option<String>>,
    /// Why the last write was refused, if it was.
    last_refusal: Mutex<Option<Error>>,
    http: reqwest::Client,
    runtime: tokio::runtime::Runtime,
}

pub(crate) struct Entry {
    pub key: String,
    pub value: Vec<u8>,
    pub revision: i64,
    pub lease: i64,
}

pub(crate) enum Write {
    /// With the lease that it ends with, or 0.
    Put(String, Vec<u8>, i64),
    Delete(String),
}

enum Fault {
    /// Another member may do better.
    Silent(String),
    /// It does not know the gateway's paths.
    NoGateway(String),
    Full,
    Said(i64, String),
}

fn number(value: &Value) -> i64 {
    value
        .as_str()
        .and_then(|text| text.parse().ok())
        .or(value.as_i64())
        .unwrap_or(0)
}

fn bytes(value: &Value) -> Vec<u8> {
    value
        .as_str()
        .and_then(|text| BASE64.decode(text.as_bytes()).ok())
        .unwrap_or_default()
}

fn deepest_cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| {
        error.source()
    });
    causes.last().map_or_else(String::new, ToString::to_string)
}

fn endpoint(text: &str) -> Result<Url> {
    let is_plain = |url: &Url| {
        ["http", "https"].contains(&url.scheme())
            && (url.username(), url.password(), url.path(), url.query()) == ("", None, "/", None)
    };
    // The text is not repeated, in case it holds a password.
    let invalid =
        || Error::Invalid("an address of etcd is not http://HOST:PORT or https://HOST:PORT".into());
    Url::parse(text.trim())
        .ok()
        .filter(is_plain)
        .ok_or_else(invalid)
}

/// All keys that start with `prefix`, which ends in a slash.
fn range(prefix: &str) -> Value {
    let end = format!("{}0", prefix.trim_end_matches('/'));
    json!({ "key": BASE64.encode(prefix.as_bytes()), "range_end": BASE64.encode(end.as_bytes()) })
}

impl Etcd {
    /// Asks nothing yet.
    pub fn new(access: Access) -> Result<Self> {
        let endpoints = access
            .endpoints
            .iter()
            .map(|text| endpoint(text))
            .collect::<Result<Vec<_>>>()?;
        let is_plain = |url: &Url| url.scheme() == "http";
        if endpoints.iter().any(is_plain)
            && (access.authorities.is_some() || access.certificate.is_some())
        {
            return Err(Error::Invalid(
                "a certificate is given, and an address of etcd is not https://".into(),
            ));
        }
        let invalid = |what: &str| Error::Invalid(format!("{what} is not valid PEM"));
        let mut http = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none());
        if let Some(pem) = &access.authorities {
            let trusted = reqwest::Certificate::from_pem_bundle(pem)
                .ok()
                .filter(|trusted| !trusted.is_empty());
            http =
                http.tls_certs_only(trusted.ok_or_else(|| invalid("the authority's certificate"))?);
        } else if endpoints.iter().all(is_plain) {
            http = http.tls_certs_only([]);
        }
        if let Some(pem) = &access.certificate {
            http = http.identity(
                reqwest::Identity::from_pem(pem)
                    .map_err(|_| invalid("the certificate or its key"))?,
            );
        }
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("annal-etcd")
            .enable_all()
            .build();
        Ok(Self {
            endpoints,
            current: 0.into(),
            login: access.login,
            token: Mutex::default(),
            last_refusal: Mutex::default(),
            http: http
                .build()
                .map_err(|error| Error::Invalid(deepest_cause(&error)))?,
            runtime: runtime.map_err(|error| Error::Invalid(error.to_string()))?,
        })
    }

    fn post(
        &self,
        url: &Url,
        (path, body): (&str, &Value),
        token: Option<&str>,
        limit: Duration,
    ) -> std::result::Result<Value, Fault> {
        let silent =
            |cause: &str| Fault::Silent(format!("{}: {cause}", url.as_str().trim_end_matches('/')));
        let mut request = self
            .http
            .post(format!("{url}v3/{path}"))
            .timeout(limit)
            .body(body.to_string());
        // A member that is cut off from the others then says so at once.
        request = request.header("Grpc-Metadata-hasleader", "true");
        request = token.into_iter().fold(request, |request, token| {
            request.header("Authorization", token)
        });
        let text = self.runtime.block_on(async {
            let mut response = request.send().await?;
            let mut text = Vec::new();
            while let Some(part) = response
                .chunk()
                .await?
                .filter(|_| text.len() <= MAX_ANSWER_BYTES)
            {
                text.extend_from_slice(&part);
            }
            Ok((response.status(), text))
        });
        let (status, text) = text.map_err(|error| silent(&deepest_cause(&error)))?;
        let start = || {
            String::from_utf8_lossy(&text[..text.len().min(200)])
                .trim()
                .to_owned()
        };
        let Ok(mut answer) = serde_json::from_slice::<Value>(&text) else {
            return Err(match status {
                reqwest::StatusCode::NOT_FOUND => {
                    Fault::NoGateway(format!("{url}v3/ is not found"))
                }
                // The gateway's own refusal of a client certificate, while users are on.
                _ if start().starts_with("CommonName") => Fault::Said(INVALID_ARGUMENT, start()),
                _ => silent(&format!("it says {:?}", start())),
            });
        };
        // A streaming call wraps its answer, and its error.
        let error = if answer["error"].is_object() {
            &answer["error"]
        } else {
            &answer
        };
        let code = number(&error["code"]).max(number(&error["grpc_code"]));
        let message = error["message"]
            .as_str()
            .unwrap_or_default()
            .trim_start_matches("etcdserver: ")
            .to_owned();
        let result = answer.get_mut("result").map(Value::take).unwrap_or(answer);
        match code {
            0 if result["header"].is_object() => Ok(result),
            0 => Err(silent(&format!("it says {:?}", start()))),
            _ if message.contains("database space exceeded") => Err(Fault::Full),
            _ if FINAL.contains(&code) || (code != UNAVAILABLE && message.contains("auth")) => {
                Err(Fault::Said(code, message))
            }
            _ => Err(silent(&message)),
        }
    }

    /// A token ends after a time, and with the member that gave it.
    fn post_logged_in(
        &self,
        url: &Url,
        call: (&str, &Value),
        limit: Duration,
    ) -> std::result::Result<Value, Fault> {
        let token = self.token.lock().clone();
        let Some((name, password)) = &self.login else {
            return self.post(url, call, None, limit);
        };
        match token.map(|token| self.post(url, call, Some(&token), limit)) {
            Some(Err(Fault::Said(code, _))) if code != NOT_FOUND => {}
            Some(answer) => return answer,
            None => {}
        }
        let granted = self.post(
            url,
            (
                "auth/authenticate",
                &json!({ "name": name, "password": password }),
            ),
            None,
            PATIENCE,
        )?;
        let token = granted["token"].as_str().unwrap_or_default();
        *self.token.lock() = Some(token.into());
        self.post(url, call, Some(token), limit)
    }

    /// `None` if the lease that it names has ended. A call that has failed may still have its
    /// effect.
    fn call(&self, path: &str, body: &Value, limit: Duration) -> Result<Option<Value>> {
        let first = self.current.load(Ordering::Relaxed);
        let mut causes = Vec::new();
        let mut without_gateway = 0;
        for at in (first..first + self.endpoints.len()).map(|at| at % self.endpoints.len()) {
            match self.post_logged_in(&self.endpoints[at], (path, body), limit) {
                Ok(answer) => return Ok(Some(answer)),
                Err(Fault::Said(NOT_FOUND, _)) => return Ok(None),
                Err(Fault::Said(_, message)) => return Err(Error::Refused(message)),
                Err(Fault::Full) => return Err(Error::Full),
                Err(Fault::Silent(cause)) => causes.push(cause),
                Err(Fault::NoGateway(cause)) => {
                    without_gateway += 1;
                    causes.push(cause);
                }
            }
            let next = (at + 1) % self.endpoints.len();
            let _unless_another_has =
                self.current
                    .compare_exchange(at, next, Ordering::Relaxed, Ordering::Relaxed);
        }
        // Some versions meet a token from before a restart with silence.
        self.token.lock().take();
        let causes = causes.join("; ");
        Err(if without_gateway == self.endpoints.len() {
            Error::NoGateway(causes)
        } else {
            Error::Unreachable(causes)
        })
    }

    /// The store's revision, which grows with every change.
    pub(crate) fn revision(&self, prefix: &str) -> Result<i64> {
        self.header_field(prefix, "revision")
    }

    /// Grows with every election.
    pub(crate) fn term(&self, prefix: &str) -> Result<i64> {
        self.header_field(prefix, "raft_term")
    }

    fn header_field(&self, prefix: &str, field: &str) -> Result<i64> {
        let answer = self.call(
            "kv/range",
            &json!({ "key": BASE64.encode(prefix.as_bytes()) }),
            ANSWER_WITHIN,
        )?;
        Ok(number(&answer.unwrap_or_default()["header"][field]))
    }

    pub(crate) fn read(&self, prefix: &str) -> Result<(i64, Vec<Entry>)> {
        let answer = self.call("kv/range", &range(prefix), PATIENCE)?;
        let answer = answer.ok_or_else(|| Error::NoGateway("kv/range is not found".into()))?;
        let entry = |found: &Value| Entry {
            key: String::from_utf8_lossy(&bytes(&found["key"])).into(),
            value: bytes(&found["value"]),
            revision: number(&found["mod_revision"]),
            lease: number(&found["lease"]),
        };
        Ok((
            number(&answer["header"]["revision"]),
            answer["kvs"]
                .as_array()
                .into_iter()
                .flatten()
                .map(entry)
                .collect(),
        ))
    }

    /// Makes all the writes if each key was last changed at that revision, where 0 is for one that
    /// is absent.
    pub(crate) fn change(&self, unchanged: &[(String, i64)], writes: Vec<Write>) -> Result<bool> {
        let encode = |key: &str| BASE64.encode(key.as_bytes());
        let compare = |(key, revision): &(String, i64)| json!({ "key": encode(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision.to_string() });
        let write = |write| match write {
            Write::Put(key, value, lease) => {
                json!({ "request_put": { "key": encode(&key), "value": BASE64.encode(&value), "lease": lease.to_string() } })
            }
            Write::Delete(key) => json!({ "request_delete_range": { "key": encode(&key) } }),
        };
        let body = json!({
            "compare": unchanged.iter().map(compare).collect::<Vec<_>>(),
            "success": writes.into_iter().map(write).collect::<Vec<_>>(),
        });
        let answer = self.call("kv/txn", &body, PATIENCE);
        self.log_refusal(answer.as_ref().err());
        Ok(answer?.is_some_and(|answer| answer["succeeded"] == true))
    }

    /// A server tries a write again and again, and would otherwise never say why it takes no
    /// volume.
    fn log_refusal(&self, error: Option<&Error>) {
        let refusal = error.filter(|error| matches!(error, Error::Refused(_) | Error::Full));
        let mut last = self.last_refusal.lock();
        if let Some(refusal) = refusal
            && last.as_ref() != Some(refusal)
        {
            tracing::warn!("cannot change the cluster's map: {refusal}");
        }
        *last = refusal.cloned();
    }

    pub(crate) fn grant(&self, term: Duration) -> Result<i64> {
        let granted = self
            .call("lease/grant", &json!({ "TTL": term.as_secs() }), PATIENCE)?
            .unwrap_or_default();
        Some(number(&granted["ID"]))
            .filter(|id| *id != 0)
            .ok_or_else(|| Error::Refused("it grants no lease".into()))
    }

    /// Returns whether the lease was still there.
    pub(crate) fn renew(&self, lease: i64) -> Result<bool> {
        let answer = self.call(
            "lease/keepalive",
            &json!({ "ID": lease.to_string() }),
            ANSWER_WITHIN,
        )?;
        Ok(answer.is_some_and(|answer| number(&answer["TTL"]) > 0))
    }

    pub(crate) fn revoke(&self, lease: i64) -> Result<()> {
        self.call(
            "lease/revoke",
            &json!({ "ID": lease.to_string() }),
            ANSWER_WITHIN,
        )
        .map(drop)
    }
}
