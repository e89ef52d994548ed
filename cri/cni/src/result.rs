//! What a plugin answers to ADD.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::INTERFACE;
use crate::config::field;
use crate::version::Version;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct AddResult {
    /// The reply, with the fields we do not know, for the next plugin and for DEL.
    pub fields: Map<String, Value>,
    /// The addresses of the pod's interface, IPv4 first.
    pub ips: Vec<IpAddr>,
}

#[derive(Deserialize)]
struct Interface {
    #[serde(default)]
    name: String,
}

#[derive(Deserialize)]
struct Address {
    #[serde(alias = "ip")]
    address: String,
    /// An index into the interfaces. Absent or negative, it means the pod's.
    interface: Option<i64>,
}

impl AddResult {
    /// Reads a reply of any version, and restates it in the network's.
    pub fn parse(reply: &[u8], version: Version) -> Result<Self, String> {
        let unreadable = |why: String| {
            format!("unreadable result ({why}): {:?}", String::from_utf8_lossy(reply).trim())
        };
        let fields: Option<Map<_, _>> =
            serde_json::from_slice(reply).map_err(|error| unreadable(error.to_string()))?;
        let mut fields = fields.unwrap_or_default();
        let ips = pod_addresses(&fields).map_err(unreadable)?;
        restate(&mut fields, version);
        Ok(Self { fields, ips })
    }
}

fn pod_addresses(fields: &Map<String, Value>) -> Result<Vec<IpAddr>, String> {
    let interfaces: Vec<Interface> = field(fields, "interfaces")?;
    let mut addresses: Vec<Address> = field(fields, "ips")?;
    for before_0_3 in ["ip4", "ip6"] {
        addresses.extend(field::<Option<Address>>(fields, before_0_3)?);
    }
    let mut ips = Vec::new();
    for Address { address, interface } in addresses {
        let name = match interface.and_then(|index| usize::try_from(index).ok()) {
            Some(i) => &interfaces.get(i).ok_or(format!("it lists no interface {i}"))?.name,
            None => INTERFACE,
        };
        let ip = address.split_once('/').and_then(|(ip, _)| ip.parse::<IpAddr>().ok());
        let ip = ip.ok_or(format!("{address:?} is not an address with a prefix length"))?;
        if name == INTERFACE && !ips.contains(&ip) {
            ips.push(ip);
        }
    }
    ips.sort_by_key(IpAddr::is_ipv6);
    Ok(ips)
}

/// Some plugins always answer in one version, yet refuse a `prevResult` not in the network's.
fn restate(fields: &mut Map<String, Value>, version: Version) {
    fields.insert("cniVersion".into(), json!(version));
    if version < Version::V0_3_0 {
        return;
    }
    for family in ["ip4", "ip6"] {
        let Some(Value::Object(mut old)) = fields.remove(family) else { continue };
        if let Some(Value::Array(routes)) = old.remove("routes") {
            append(fields, "routes", routes);
        }
        if let Some(address) = old.remove("ip") {
            old.insert("address".into(), address);
        }
        append(fields, "ips", vec![old.into()]);
    }
    let ips = fields.get_mut("ips").and_then(Value::as_array_mut);
    for ip in ips.into_iter().flatten().filter_map(Value::as_object_mut) {
        if version >= Version::V1_0_0 {
            ip.remove("version");
        } else {
            let v6 = ip.get("address").and_then(Value::as_str).is_some_and(|a| a.contains(':'));
            ip.insert("version".into(), if v6 { "6" } else { "4" }.into());
        }
    }
}

fn append(fields: &mut Map<String, Value>, key: &str, items: Vec<Value>) {
    match fields.entry(key).or_insert(Value::Null) {
        Value::Array(list) => list.extend(items),
        absent => *absent = items.into(),
    }
}
