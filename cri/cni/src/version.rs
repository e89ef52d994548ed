//! The versions of the CNI specification that we speak.

use serde::{Deserialize, Serialize};

/// A version of the specification. Later ones compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Version {
    #[serde(rename = "0.1.0")]
    V0_1_0,
    #[serde(rename = "0.2.0")]
    V0_2_0,
    /// Results list interfaces and any number of addresses.
    #[serde(rename = "0.3.0")]
    V0_3_0,
    #[serde(rename = "0.3.1")]
    V0_3_1,
    /// DEL is given the result of ADD.
    #[serde(rename = "0.4.0")]
    V0_4_0,
    /// An address no longer states its family.
    #[serde(rename = "1.0.0")]
    V1_0_0,
    /// STATUS and GC.
    #[serde(rename = "1.1.0")]
    V1_1_0,
}

impl Version {
    /// The latest that we speak of those a configuration offers. Offering none means the first.
    pub fn choose(offered: &[String]) -> Result<Self, String> {
        if offered.is_empty() {
            return Ok(Self::V0_1_0);
        }
        let known = offered.iter().filter_map(|v| serde_json::from_value(v.as_str().into()).ok());
        known.max().ok_or_else(|| format!("it asks for CNI {offered:?}; davit has 0.1.0 to 1.1.0"))
    }
}
