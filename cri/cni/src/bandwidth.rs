//! A pod's bandwidth limits, which Kubernetes passes as annotations.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

/// The arguments of the `bandwidth` capability, if the pod has a limit.
pub(crate) fn limits(annotations: &BTreeMap<String, String>) -> Result<Option<Value>, String> {
    let mut limits = Map::new();
    for direction in ["Ingress", "Egress"] {
        let key = format!("kubernetes.io/{}-bandwidth", direction.to_lowercase());
        let read = |text: &String| {
            rate(text).map_err(|why| format!("annotation {key} is {text:?}: {why}"))
        };
        let rate = annotations.get(&key).map(read).transpose()?;
        limits.insert(format!("{direction}Rate"), rate.unwrap_or(0).into());
        // Kubernetes has no setting for the burst, and the plugin demands one.
        limits.insert(format!("{direction}Burst"), rate.map_or(0, |_| u32::MAX).into());
    }
    Ok(limits.values().any(|limit| limit != 0).then(|| limits.into()))
}

/// Bits per second, rounded up, within the bounds that Kubernetes sets.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "whole and in range")]
fn rate(text: &str) -> Result<u64, &'static str> {
    let bits = quantity(text).ok_or("not a quantity such as 10M or 1.5Gi")?.ceil();
    if !(1e3..=1e15).contains(&bits) {
        return Err("it must lie between 1k and 1P bits per second");
    }
    Ok(bits as u64)
}

/// Reads a Kubernetes quantity. Powers of ten go through the parser, as 1.1 * 1000 exceeds 1100.
fn quantity(text: &str) -> Option<f64> {
    let end = text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len());
    let (number, suffix) = text.split_at(end);
    let scaled = |exponent: i32| format!("{number}e{exponent}").parse::<f64>().ok();
    let mut decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].into_iter().zip(-3..);
    let mut binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip(1..);
    if let Some((_, power)) = decimal.find(|(name, _)| *name == suffix) {
        scaled(3 * power)
    } else if let Some((_, power)) = binary.find(|(name, _)| *name == suffix) {
        Some(scaled(0)? * 1024_f64.powi(power))
    } else {
        scaled(suffix.strip_prefix(['e', 'E'])?.parse().ok()?)
    }
}

#[cfg(test)]
mod tests {
    use super::rate;

    #[test]
    fn every_form_of_quantity_is_read_exactly() {
        for (text, bits) in [
            ("1000", 1000),
            ("1.1k", 1100),
            ("+10M", 10_000_000),
            (".5G", 500_000_000),
            ("1.5Ki", 1536),
            ("2Gi", 2 << 30),
            ("1e6", 1_000_000),
            ("12E+3", 12_000),
            ("1000001m", 1001),
            ("1P", 1_000_000_000_000_000),
        ] {
            assert_eq!(rate(text), Ok(bits), "{text}");
        }
    }

    #[test]
    fn other_text_is_not_a_quantity() {
        for text in ["", "M", "10K", "10 M", "10Mbit", "1e", "1.2.3k", "inf", "NaN", "1e3k", "é"] {
            assert!(rate(text).unwrap_err().starts_with("not a quantity"), "{text}");
        }
    }

    #[test]
    fn unreasonable_rates_are_refused() {
        for text in ["0", "999", "-5M", "1Pi", "1E", "1e999"] {
            assert!(rate(text).unwrap_err().contains("between 1k and 1P"), "{text}");
        }
    }
}
