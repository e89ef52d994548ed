//! Signatures that come with a certificate, or with an entry in a transparency log.

use super::sigstore::{ISSUER, Log, authority, certificate, keyless, logged};
use super::*;

const ALICE: &str = "email:alice@corp.test";

/// Alice's policy, but for one field of `fulcio`.
fn fulcio_with(key: &str, value: &str) -> Value {
    let mut fulcio =
        json!({"caPath": "ca.pem", "oidcIssuer": ISSUER, "subjectEmail": "alice@corp.test"});
    fulcio[key] = value.into();
    signed(json!({"fulcio": fulcio, "rekorPublicKeyPath": "rekor.pub"}))
}

fn alice() -> Value {
    fulcio_with("oidcIssuer", ISSUER)
}

#[test]
fn a_keyless_signature_needs_the_right_holder_issuer_authority_and_log() {
    guarded_story(async |node| {
        sigstore::start();
        authority("other-ca");
        public_key("other-log", P256);
        let other_log = alice().as_object().cloned().map(|mut all| {
            all["rekorPublicKeyPath"] = "other-log.pub".into();
            Value::Object(all)
        });
        for format in FORMATS {
            let image = push(node, &format!("{format:?}")).await;
            sign(format, &keyless(ALICE, Log::Honest), &image);
            for (requirement, refusal) in [
                (fulcio_with("subjectEmail", "bob@corp.test"), Some("was made by alice@corp.test")),
                (fulcio_with("oidcIssuer", "https://other.test"), Some("issuer mismatch")),
                (fulcio_with("caPath", "other-ca.pem"), Some("certificate chain is invalid")),
                (other_log.clone().unwrap(), Some("no transparency log that the policy trusts")),
                (alice(), None),
            ] {
                require(requirement);
                expect(node, format, &image.name, refusal).await;
            }
        }
    });
}

#[test]
fn the_log_must_have_this_signature_from_a_time_when_its_certificate_was_valid() {
    guarded_story(async |node| {
        sigstore::start();
        require(alice());
        for format in FORMATS {
            let early = push(node, &format!("early-{format:?}")).await;
            sign(format, &keyless(ALICE, Log::Early), &early);
            expect(node, format, &early.name, Some("not yet valid")).await;
            let stale = push(node, &format!("stale-{format:?}")).await;
            sign(format, &keyless(ALICE, Log::Stale), &stale);
            expect(node, format, &stale.name, Some("log entry does not match")).await;
        }
    });
}

#[test]
fn a_policy_that_names_a_log_wants_even_a_keys_signature_in_it() {
    guarded_story(async |node| {
        sigstore::start();
        let unlogged = key("ours", P256);
        require(signed(json!({"keyPath": "ours.pub", "rekorPublicKeyPaths": ["rekor.pub"]})));
        for format in FORMATS {
            let image = push(node, &format!("{format:?}")).await;
            sign(format, &unlogged, &image);
            expect(node, format, &image.name, Some("is in no transparency log")).await;
            sign(format, &format!("--key ours.key {}", logged()), &image);
            expect(node, format, &image.name, None).await;
        }
    });
}

#[test]
fn a_ci_job_is_known_by_its_uri_and_sigstore_by_its_trusted_root() {
    guarded_story(async |node| {
        sigstore::start();
        cosign(
            "trusted-root create --out trusted.json \
             --fulcio url=https://fulcio.test,certificate-chain=ca.pem \
             --rekor url=https://rekor.test,public-key=rekor.pub,start-time=2020-01-01T00:00:00Z",
        );
        let job = "https://ci.test/team/app/release.yml@refs/tags/v1";
        for format in FORMATS {
            let image = push(node, &format!("{format:?}")).await;
            sign(format, &keyless(&format!("URI:{job}"), Log::Honest), &image);
            for (key, holder, is_accepted) in [
                ("subjectUri", job, true),
                ("subjectUri", "https://ci.test/team/app/release.yml@refs/tags/*", true),
                ("subjectUri", "https://ci.test/team/app/release.yml", false),
                ("subjectUri", "https://ci.test/others/*", false),
                ("subjectEmail", job, false),
            ] {
                let fulcio = json!({"oidcIssuer": ISSUER, key: holder});
                require(signed(json!({"fulcio": fulcio, "trustedRootPath": "trusted.json"})));
                match is_accepted {
                    true => accepts(node, &image.name).await,
                    false => refuses(node, &image.name, &format!("was made by {job}")).await,
                }
            }
        }
    });
}

#[test]
fn a_private_authority_vouches_for_a_key_without_a_log() {
    guarded_story(async |node| {
        authority("ca");
        authority("other-ca");
        let flags = key("ours", P256) + " --certificate ours.crt --certificate-chain ca.pem";
        certificate("ours", &format!("{ALICE},DNS:build.corp.test"), 1);
        for format in FORMATS {
            let image = push(node, &format!("{format:?}")).await;
            sign(format, &flags, &image);
            for (key, value, refusal) in [
                ("subjectHostname", "build.corp.test", None),
                ("subjectHostname", "other.corp.test", Some("for another host")),
                ("subjectEmail", "bob@corp.test", Some("was made by alice@corp.test")),
                ("caRootsPath", "other-ca-root.pem", Some("certificate that is not trusted")),
            ] {
                let mut pki =
                    json!({"caRootsPath": "ca-root.pem", "subjectEmail": "alice@corp.test"});
                pki["caIntermediatesPath"] = "ca-issuer.pem".into();
                pki[key] = value.into();
                require(signed(json!({"pki": pki})));
                expect(node, format, &image.name, refusal).await;
            }
        }
    });
}
