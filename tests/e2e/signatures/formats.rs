//! Signatures made with a key: where they are found, and what they must say.

use davit_tests::image::digest;

use super::front::{MANIFEST, document, put};
use super::*;

#[test]
fn only_the_right_keys_signature_lets_an_image_in_and_no_layer_is_fetched_before() {
    guarded_story(async |node| {
        let (ours, theirs) = (key("ours", P256), key("theirs", P256));
        for format in FORMATS {
            let image = push(node, &format!("{format:?}")).await;
            require(signed_by("ours"));
            expect(node, format, &image.name, Some("none was found")).await;
            sign(format, &theirs, &image);
            expect(node, format, &image.name, Some("was not made with such a key")).await;
            let layer = digest(&image.image.layers.last().unwrap().bytes);
            let was_fetched = || front().requests.iter().any(|one| one.ends_with(&layer));
            assert!(!was_fetched());

            sign(format, &ours, &image);
            expect(node, format, &image.name, None).await;
            assert!(was_fetched());
            accepts(node, &image.by_digest()).await;

            public_key("unused", P256);
            let data = |name| operator(&format!("base64 {name}.pub"));
            require(signed(json!({"keyDatas": [data("unused"), data("theirs")]})));
            expect(node, format, &image.name, None).await;
        }
    });
}

#[test]
fn every_kind_of_key_signs_in_both_formats() {
    guarded_story(async |node| {
        for (name, algorithm) in [
            ("p384", "ec -pkeyopt ec_paramgen_curve:P-384"),
            ("p521", "ec -pkeyopt ec_paramgen_curve:P-521"),
            ("rsa", "rsa"),
            ("ed25519", "ed25519"),
        ] {
            let flags = key(name, algorithm);
            public_key("other", algorithm);
            for format in FORMATS {
                let image = push(node, &format!("{name}-{format:?}")).await;
                sign(format, &flags, &image);
                require(signed_by(name));
                accepts(node, &image.name).await;
                require(signed_by("other"));
                refuses(node, &image.name, "was not made with such a key").await;
            }
        }
    });
}

#[test]
fn the_name_in_a_signature_is_held_to_signed_identity() {
    guarded_story(async |node| {
        let flags = key("ours", P256);
        let (old, bundled, own) =
            (push(node, "old").await, push(node, "bundled").await, push(node, "own").await);
        sign(Format::Old, &flags, &old);
        sign(Format::Bundle, &flags, &bundled);
        write("passphrase", "");
        let (code, shown) = skopeo(&format!(
            "--insecure-policy copy --src-tls-verify=false --dest-tls-verify=false \
             --sign-by-sigstore-private-key ours.key --sign-passphrase-file passphrase \
             docker://{0} docker://{0}",
            own.name
        ));
        assert_eq!(code, 0, "{shown}");
        node.registry.push("app:moved", &own.image).await;
        let moved = format!("{REGISTRY}/app:moved");

        let identity =
            |rule| require(signed(json!({"keyPath": "ours.pub", "signedIdentity": rule})));
        identity(Value::Null);
        expect(node, Format::Old, &own.name, None).await;
        expect(node, Format::Old, &own.by_digest(), None).await;
        expect(node, Format::Old, &moved, Some("signedIdentity does not accept")).await;
        expect(node, Format::Old, &old.name, Some("(matchRepository would)")).await;
        accepts(node, &bundled.name).await;

        identity(json!({"type": "exactReference", "dockerReference": own.name}));
        expect(node, Format::Old, &moved, None).await;
        refuses(node, &bundled.name, "a bundle names no image").await;
    });
}

#[test]
fn a_signature_of_the_index_or_of_this_platforms_manifest_will_do() {
    guarded_story(async |node| {
        let flags = key("ours", P256);
        require(signed_by("ours"));
        for (format, signs_index) in FORMATS.into_iter().flat_map(|it| [(it, true), (it, false)]) {
            let tag = format!("{format:?}-{signs_index}");
            let mut image = push(node, &tag).await;
            let index = node.registry.push_index(&format!("app:{tag}"), &image.image).await;
            if signs_index {
                image.digest = index;
            }
            sign(format, &flags, &image);
            accepts(node, &image.name).await;
        }
    });
}

#[test]
fn another_images_signature_or_an_attestation_is_no_signature() {
    guarded_story(async |node| {
        let flags = key("ours", P256);
        require(signed_by("ours"));
        let good = push(node, "good").await;
        for format in FORMATS {
            let bad = push(node, &format!("{format:?}")).await;
            sign(format, &flags, &good);
            put(&bad.attachment(format), &document(&good.attachment(format)));
            let words = format!("is of another image, {}", good.digest);
            expect(node, format, &bad.name, Some(&words)).await;
        }

        let attested = push(node, "attested").await;
        write("predicate.json", "{}");
        for is_new in [false, true] {
            cosign(&format!(
                "attest {OFFLINE} {flags} --new-bundle-format={is_new} --predicate predicate.json \
                 --type https://scanner.test/report {}",
                attested.by_digest()
            ));
        }
        refuses(node, &attested.name, "none was found").await;

        // The labels are not signed, so anyone can make them those of a signature.
        let mut index = document(&attested.attachment(Format::Bundle));
        let digest_listed = index["manifests"][0]["digest"].as_str().unwrap();
        let mut manifest = document(&format!("/v2/app/manifests/{digest_listed}"));
        manifest["annotations"]["dev.sigstore.bundle.predicateType"] =
            "https://sigstore.dev/cosign/sign/v1".into();
        put("/v2/app/manifests/relabelled", &manifest);
        let text = manifest.to_string();
        index["manifests"] =
            json!([{"mediaType": MANIFEST, "digest": digest(text.as_bytes()), "size": text.len()}]);
        put(&attested.attachment(Format::Bundle), &index);
        let old = attested.attachment(Format::Old);
        let mut manifest = document(&old.replace(".sig", ".att"));
        manifest["layers"][0]["mediaType"] =
            "application/vnd.dev.cosign.simplesigning.v1+json".into();
        put(&old, &manifest);
        refuses(node, &attested.name, "a bundle is an attestation of type").await;
        expect(node, Format::Old, &attested.name, Some("a signature is malformed")).await;
    });
}

#[test]
fn the_referrers_api_yields_a_signature_among_thousands_of_other_things() {
    guarded_story(async |node| {
        let image = push(node, "1").await;
        sign(Format::Bundle, &key("ours", P256), &image);
        require(signed_by("ours"));
        let other = |number: u32| {
            let mut entry =
                json!({"mediaType": MANIFEST, "digest": digest(&number.to_le_bytes()), "size": 2});
            entry["artifactType"] = "application/spdx+json".into();
            if number.is_multiple_of(2) {
                entry["artifactType"] = "application/vnd.dev.sigstore.bundle.v0.3+json".into();
                entry["annotations"] =
                    json!({"dev.sigstore.bundle.predicateType": "https://slsa.test"});
            }
            entry
        };
        front().other_referrers = Some((0..1200).map(other).collect());
        accepts(node, &image.name).await;
        let count = |text| front().requests.iter().filter(|one| one.contains(text)).count();
        assert_eq!((count("/referrers/"), count("GET /v2/app/manifests/sha256:")), (25, 2));

        front().other_referrers = Some((0..5001).map(other).collect());
        let unsigned = push(node, "2").await;
        let words = "over the limit of 100 pages of referrers";
        assert_refused(node.try_pull(&unsigned.name).await, Code::ResourceExhausted, words);
    });
}

#[test]
fn a_registry_that_fails_is_not_taken_for_one_without_signatures() {
    guarded_story(async |node| {
        let (image, flags) = (push(node, "1").await, key("ours", P256));
        sign(Format::Old, &flags, &image);
        require(signed_by("ours"));
        front().fails = Some((".sig", 403));
        let status = node.try_pull(&image.name).await.unwrap_err();
        assert_shows(status.message(), &["signatures", "403"]);
        assert!(!status.message().contains("none was found"), "{status:?}");
        assert_eq!(node.image(&image.name).await, None);

        // One good signature is enough, whatever becomes of the search for others.
        for status in [400, 403, 405] {
            front().fails = Some(("/referrers/", status));
            accepts(node, &image.name).await;
        }
    });
}
