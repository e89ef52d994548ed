//! Stand-ins for Fulcio and Rekor, which the real cosign signs with. openssl holds their keys.

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use ring::digest::{SHA256, digest};
use serde_json::Value;

use super::server::{Request, response, serve};
use super::*;

const ADDRESS: &str = "127.0.0.1:5002";
pub const ISSUER: &str = "https://login.test";

/// What the log does with the next signature.
#[derive(Clone, Copy)]
pub enum Log {
    Honest,
    /// It dates the entry an hour before the certificate.
    Early,
    /// It hands out the entry of the signature before.
    Stale,
}

/// Makes `ca.pem`, which holds the intermediate and the root, and `rekor.pub`.
pub fn start() {
    authority("ca");
    public_key("rekor", P256);
    let mut state = State::default();
    serve(ADDRESS, move |request| match request.target.as_str() {
        "/api/v1/signingCert" => state.certify(&request),
        "/api/v1/log/entries" => state.record(&serde_json::from_slice(&request.body).unwrap()),
        _ => response(404, &[], ""),
    });
}

/// cosign's flags for signing without a key as `holder`, such as `email:a@b.test`.
pub fn keyless(holder: &str, log: Log) -> String {
    let claims = json!({"iss": ISSUER, "sub": holder, "log": log as u8});
    let parts = [json!({"alg": "RS256"}).to_string(), claims.to_string(), "unsigned".into()];
    let token = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".");
    let fulcio = format!("--fulcio-url http://{ADDRESS} --insecure-skip-verify");
    format!("{fulcio} --identity-token {token} {}", logged())
}

pub fn logged() -> String {
    format!("--rekor-url http://{ADDRESS}")
}

/// Makes `NAME-root.pem`, an intermediate `NAME-issuer.pem`, and `NAME.pem` with both.
pub fn authority(name: &str) {
    let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-384 -nodes -days 2";
    operator(&format!(
        "{new} -subj /CN={name}-root -keyout {name}-root.key -out {name}-root.pem
         {new} -subj /CN={name}-issuer -keyout {name}-issuer.key -out {name}-issuer.pem \
             -CA {name}-root.pem -CAkey {name}-root.key
         cat {name}-issuer.pem {name}-root.pem >{name}.pem"
    ));
}

/// Has the authority `ca` issue `NAME.crt` for `NAME.pub`.
pub fn certificate(name: &str, holder: &str, days: u8) {
    let issuer = format!("1.3.6.1.4.1.57264.1.8=ASN1:UTF8String:{ISSUER}");
    let usage = "keyUsage=critical,digitalSignature\nextendedKeyUsage=codeSigning";
    write("extensions", format!("subjectAltName=critical,{holder}\n{usage}\n{issuer}"));
    operator(&format!(
        "openssl x509 -new -subj / -force_pubkey {name}.pub -days {days} -extfile extensions \
             -CA ca-issuer.pem -CAkey ca-issuer.key -out {name}.crt"
    ));
}

#[derive(Default)]
struct State {
    /// The log's time for the next entry, if a certificate has set one.
    time: Option<u64>,
    repeats: bool,
    last: Vec<u8>,
}

impl State {
    /// The certificate is valid only in the second of its issue, so it has soon expired.
    fn certify(&mut self, request: &Request) -> Vec<u8> {
        let claims = request.headers["authorization"].split('.').nth(1).unwrap();
        let claims: Value =
            serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(claims).unwrap()).unwrap();
        let asked: Value = serde_json::from_slice(&request.body).unwrap();
        let key = BASE64_STANDARD.decode(asked["publicKey"]["content"].as_str().unwrap()).unwrap();
        write("signer.pub", key);
        certificate("signer", claims["sub"].as_str().unwrap(), 0);
        let start = "openssl x509 -in signer.crt -noout -startdate | cut -d = -f 2 | date -f - +%s";
        let start: u64 = operator(start).trim().parse().unwrap();
        self.time = Some(if claims["log"] == Log::Early as u8 { start - 3600 } else { start });
        self.repeats = claims["log"] == Log::Stale as u8;
        let chain = operator("cat signer.crt ca.pem");
        response(201, &["Content-Type: application/pem-certificate-chain"], &chain)
    }

    /// Each entry is the only leaf of a tree of its own.
    fn record(&mut self, proposed: &Value) -> Vec<u8> {
        let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let time = self.time.take().unwrap_or_else(now);
        if !std::mem::take(&mut self.repeats) {
            self.last = canonical(proposed).to_string().into();
        }
        let (body, root) =
            (BASE64_STANDARD.encode(&self.last), sha256(&[&[0], &self.last[..]].concat()));
        operator("openssl pkey -pubin -in rekor.pub -outform der -out rekor.der");
        let id = sha256(&std::fs::read(scratch().join("rekor.der")).unwrap());
        let promise = format!(
            r#"{{"body":"{body}","integratedTime":{time},"logID":"{}","logIndex":7}}"#,
            hex(&id)
        );
        let note = format!("rekor.test - 1\n1\n{}\n", BASE64_STANDARD.encode(&root));
        let seal = BASE64_STANDARD.encode([&id[..4], &signed(&note)].concat());
        let mut entry: Value = serde_json::from_str(&promise).unwrap();
        entry["verification"] = json!({
            "signedEntryTimestamp": BASE64_STANDARD.encode(signed(&promise)),
            "inclusionProof": {
                "logIndex": 0, "treeSize": 1, "rootHash": hex(&root), "hashes": [],
                "checkpoint": format!("{note}\n\u{2014} rekor.test {seal}\n"),
            },
        });
        response(201, &["Content-Type: application/json"], &json!({hex(&root): entry}).to_string())
    }
}

/// Of an envelope, the log keeps only hashes and the signature.
fn canonical(proposed: &Value) -> Value {
    let content = &proposed["spec"]["proposedContent"];
    let Some(text) = content["envelope"].as_str() else { return proposed.clone() };
    let envelope: Value = serde_json::from_str(text).unwrap();
    let payload = BASE64_STANDARD.decode(envelope["payload"].as_str().unwrap()).unwrap();
    let hash = |bytes: &[u8]| json!({"algorithm": "sha256", "value": hex(&sha256(bytes))});
    let (signature, verifier) = (&envelope["signatures"][0]["sig"], &content["verifiers"][0]);
    json!({"apiVersion": "0.0.1", "kind": "dsse", "spec": {
        "envelopeHash": hash(text.as_bytes()),
        "payloadHash": hash(&payload),
        "signatures": [{"signature": signature, "verifier": verifier}],
    }})
}

fn signed(text: &str) -> Vec<u8> {
    write("message", text);
    operator("openssl dgst -sha256 -sign rekor.pem -out message.sig message");
    std::fs::read(scratch().join("message.sig")).unwrap()
}

fn sha256(bytes: &[u8]) -> Vec<u8> {
    digest(&SHA256, bytes).as_ref().into()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
