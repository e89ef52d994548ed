//! Which entries of an index this machine can run, and which of them it runs best.

use std::fmt;

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
    /// What the image needs of its host, such as `erofs` for its layers. We have none of them.
    #[serde(rename = "os.features")]
    features: Vec<String>,
}

/// An architecture under its OCI name, and a level of it: `v3` is `(3, 0)`, `v8.2` is `(8, 2)`.
type Level<'a> = (&'a str, (u32, u32));

impl Platform {
    pub fn host() -> Self {
        let architecture = match std::env::consts::ARCH {
            "powerpc64" if cfg!(target_endian = "little") => "ppc64le",
            "loongarch64" => "loong64",
            other => other,
        };
        let mut host =
            Self { os: "linux".into(), architecture: architecture.into(), ..Self::default() };
        host.architecture = host.level().map_or(architecture, |(name, _)| name).to_owned();
        host.variant = cpu_variant().map(str::to_owned);
        host
    }

    /// How well `self` runs `image`; lower is better, and `None` is not at all.
    ///
    /// The baseline comes first, as under containerd, so that nodes of one architecture run the
    /// same image. A 32-bit sibling is the last resort, at its highest level.
    pub fn rank(&self, image: &Self) -> Option<(u32, u32, u32)> {
        let is_foreign = !image.os.is_empty() && !image.os.eq_ignore_ascii_case(&self.os);
        if is_foreign || !image.features.is_empty() {
            return None;
        }
        let image = Self { architecture: image.architecture.to_lowercase(), ..image.clone() };
        let (own, most) = self.level()?;
        let (architecture, (major, minor)) = image.level()?;
        match (own, architecture) {
            ("amd64", "386") | ("arm64" | "arm", "arm") if own != "arm" || major <= most.0 => {
                Some((1, 8u32.checked_sub(major)?, 0))
            }
            _ => (own == architecture && (major, minor) <= most).then_some((0, major, minor)),
        }
    }

    fn level(&self) -> Option<Level<'_>> {
        let (name, baseline) = match self.architecture.as_str() {
            "amd64" | "x86_64" | "x86-64" => ("amd64", 1),
            "arm64" | "aarch64" => ("arm64", 8),
            "arm" | "armhf" => ("arm", 7),
            "armel" => ("arm", 6),
            "386" | "i386" | "x86" => ("386", 0),
            other => (other, 0),
        };
        let variant = self.variant.as_deref().unwrap_or_default().trim_start_matches('v');
        if variant.is_empty() || baseline == 0 {
            return Some((name, (baseline, 0)));
        }
        let (major, minor) = variant.split_once('.').unwrap_or((variant, "0"));
        Some((name, (major.parse().ok()?, minor.parse().ok()?)))
    }
}

#[cfg(target_arch = "x86_64")]
fn cpu_variant() -> Option<&'static str> {
    macro_rules! has {
        ($($feature:tt),*) => { $(std::arch::is_x86_feature_detected!($feature))&&* };
    }
    let levels = [
        ("v2", has!("cmpxchg16b", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2")),
        ("v3", has!("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "lzcnt", "movbe")),
        ("v4", has!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")),
    ];
    levels.into_iter().take_while(|(_, present)| *present).map(|(name, _)| name).last()
}

#[cfg(not(target_arch = "x86_64"))]
fn cpu_variant() -> Option<&'static str> {
    None
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)?;
        self.variant.iter().filter(|v| !v.is_empty()).try_for_each(|v| write!(f, "/{v}"))?;
        self.features.iter().try_for_each(|feature| write!(f, "+{feature}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn platform(text: &str) -> Platform {
        let mut parts = text.split('/').map(str::to_owned);
        let (os, architecture) = (parts.next().unwrap(), parts.next().unwrap());
        Platform { os, architecture, variant: parts.next(), features: Vec::new() }
    }

    #[test]
    fn the_best_runnable_entry_is_chosen() {
        for (host, offered, expected) in [
            ("linux/arm64", "linux/amd64 linux/arm/v7 linux/arm64", Some("linux/arm64")),
            ("linux/arm64", "linux/arm64/v9 linux/aarch64/8", Some("linux/aarch64/8")),
            ("linux/arm64", "linux/arm/v6 linux/arm/v7", Some("linux/arm/v7")),
            ("linux/arm/v6", "linux/arm/v7 linux/arm/v5 linux/arm/v6", Some("linux/arm/v6")),
            ("linux/amd64/v3", "linux/amd64/v3 linux/386 linux/amd64", Some("linux/amd64")),
            ("linux/amd64/v3", "linux/amd64/v4 linux/386 linux/amd64/v3", Some("linux/amd64/v3")),
            ("linux/amd64/v2", "linux/amd64/v3 linux/386", Some("linux/386")),
            ("linux/amd64", "windows/amd64 unknown/unknown linux/amd64/v2", None),
            ("linux/amd64", "linux/386 Linux/AMD64", Some("Linux/AMD64")),
            ("linux/riscv64", "linux/amd64 linux/riscv64", Some("linux/riscv64")),
        ] {
            let rank = |entry| Some((platform(host).rank(&platform(entry))?, entry));
            let best = offered.split(' ').filter_map(rank).min().map(|(_, entry)| entry);
            assert_eq!(best, expected, "{host} among {offered}");
        }
    }
}
