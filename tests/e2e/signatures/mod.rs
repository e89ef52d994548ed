//! Signature policies and verifier programs, with images that cosign and skopeo have signed.
