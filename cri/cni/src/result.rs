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
    /// The addresses of the pod's interface, with the first IPv4 one in front.
    pub ips: Vec<IpAddr>,
}

#[derive(Deserialize)]
struct Interface {
    name: String,
}

#[derive(Deserialize)]
struct Address {
    address: Option<String>,
    /// Its name before 0.3.
    ip: String,
    /// An index into the interfaces. Absent or negative, it means the pod's.
    interface: Option<i64>,
}

impl AddResult {
    /// Reads a reply of any version, and restates it in the network's.
    pub fn parse(reply: &[u8], version: Version) -> Result<Self, String> {
        let unreadable = |why: String| {
            format!("unreadable result ({why}): {:?}", String::from_utf8_lossy(reply).trim())
        };
        let mut fields =
            davit_lenient::parse(reply).map_err(|error| unreadable(error.to_string()))?;
        respell(&mut fields);
        let ips = pod_addresses(&fields).map_err(unreadable)?;
        restate(&mut fields, version);
        Ok(Self { fields, ips })
    }
}

/// Gives the specification's fields their proper case, so that the next plugin finds them.
fn respell(fields: &mut Map<String, Value>) {
    const NAMES: &str = "cniVersion interfaces ips routes dns ip4 ip6 name mac mtu sandbox \
        address ip gateway interface version dst gw nameservers domain search options";
    for (key, mut value) in std::mem::take(fields) {
        let Some(name) = NAMES.split(' ').find(|name| davit_lenient::spells(&key, name)) else {
            fields.insert(key, value);
            continue;
        };
        let parts = match &mut value {
            Value::Array(items) => &mut items[..],
            one => std::slice::from_mut(one),
        };
        parts.iter_mut().filter_map(Value::as_object_mut).for_each(respell);
        fields.insert(name.into(), value);
    }
}

fn pod_addresses(fields: &Map<String, Value>) -> Result<Vec<IpAddr>, String> {
    let interfaces: Vec<Interface> = field(fields, "interfaces")?;
    let mut addresses: Vec<Address> = field(fields, "ips")?;
    for before_0_3 in ["ip4", "ip6"] {
        addresses.extend(field::<Option<Address>>(fields, before_0_3)?);
    }
    let mut ips = Vec::new();
    for Address { address, ip, interface } in addresses {
        let address = address.unwrap_or(ip);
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
    if let Some(first) = ips.iter().position(IpAddr::is_ipv4) {
        ips[..=first].rotate_right(1);
    }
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
