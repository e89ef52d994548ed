//! The two things that the runtime does to network interfaces: raising loopback, and moving a
//! host's interface into a container. Everything else is CNI's job.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use libc::{IFLA_ALT_IFNAME, IFLA_IFNAME, IFLA_NET_NS_PID, IFLA_PROP_LIST};
use libc::{RTM_GETADDR, RTM_GETLINK, RTM_NEWADDR, RTM_SETLINK};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER: usize = 16;
const REQUEST_AND_ACK: u16 = 0x5;
const DUMP: u16 = 0x300;
const CREATE_OR_REPLACE: u16 = 0x500;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const RTM_NEWLINKPROP: u16 = 108;
const RTM_DELLINKPROP: u16 = 109;
/// Set in the type of an attribute that holds others.
const NESTED: u16 = 0x8000;

/// An interface that has been moved into a namespace which outlives the container gets the
/// alternative name `davit:NAME:NEW_NAME`. A name alone would not tell it from the namespace's own.
const MARK: &str = "davit:";

/// An interface, as the kernel describes it.
struct Link {
    index: [u8; 4],
    name: String,
    alternative_names: Vec<String>,
}

/// A route socket, tied to the network namespace in which it was opened.
pub struct Netlink(pub OwnedFd);

impl Netlink {
    pub fn open() -> Result<Self> {
        let socket =
            net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None);
        Ok(Self(socket.context("open a netlink socket")?))
    }

    pub fn raise_loopback(&self) -> Result<()> {
        self.call(RTM_SETLINK, 0, &link(1, Some(true)))
            .map(drop)
            .context("bring up the loopback interface")
    }

    /// Moves an interface to the namespace of `pid`, where `inside` was opened, and raises it
    /// there. A namespace that is `joined` may have it already, from an earlier container.
    pub fn move_interface(
        &self,
        name: &str,
        new_name: &str,
        pid: i32,
        inside: &Self,
        joined: bool,
    ) -> Result<()> {
        let (present, mark) = (inside.links()?, format!("{MARK}{name}:{new_name}"));
        if let Some(moved) = present.iter().find(|link| link.alternative_names.contains(&mark)) {
            ensure!(
                moved.name == new_name || new_name.contains("%d"),
                "it is in the container's namespace already, but has been renamed to {}",
                moved.name
            );
            return Ok(());
        }
        let Link { index, alternative_names, .. } = self.find(name)?;
        ensure!(inside.find(new_name).is_err(), "the container already has a {new_name}");
        // A device brings its mark back to the host when a namespace ends.
        for stale in alternative_names.iter().filter(|name| name.starts_with(MARK)) {
            self.call(RTM_DELLINKPROP, 0, &alternative_name(index, stale))
                .with_context(|| format!("remove its alternative name {stale}"))?;
        }
        // The move strips its addresses, so the permanent, global ones are put back.
        let mut addresses = self.call(RTM_GETADDR, DUMP, &[0; 8])?;
        // `struct ifaddrmsg`: family, prefix length, flags, scope, interface.
        addresses.retain(|address| {
            matches!(address[..], [_, _, flags, 0, a, b, c, d, ..] if flags & 0x80 != 0 && [a, b, c, d] == index)
        });

        let mut request = link(i32::from_ne_bytes(index), Some(false));
        push_attribute(&mut request, IFLA_NET_NS_PID, &pid.to_ne_bytes());
        push_attribute(&mut request, IFLA_IFNAME, format!("{new_name}\0").as_bytes());
        self.call(RTM_SETLINK, 0, &request)?;

        // The kernel fills in a name such as `net%d`, and may give the interface another index.
        let is_new = |link: &Link| present.iter().all(|earlier| earlier.index != link.index);
        let index = inside.links()?.into_iter().find(is_new).context("it did not arrive")?.index;
        for address in addresses {
            let mut request = [&address[..4], &index].concat();
            for (kind, value) in
                records::<4>(&address[8..]).filter(|(kind, _)| *kind != libc::IFA_LABEL)
            {
                push_attribute(&mut request, kind, value);
            }
            inside.call(RTM_NEWADDR, CREATE_OR_REPLACE, &request)?;
        }
        inside.call(RTM_SETLINK, 0, &link(i32::from_ne_bytes(index), Some(true)))?;
        // Last, so that a move which was cut short never passes for a whole one.
        if joined {
            inside
                .call(RTM_NEWLINKPROP, 0, &alternative_name(index, &mark))
                .with_context(|| format!("give it the alternative name {mark}"))?;
        }
        Ok(())
    }

    fn find(&self, name: &str) -> Result<Link> {
        let mut request = link(0, None);
        push_attribute(&mut request, IFLA_IFNAME, format!("{name}\0").as_bytes());
        let replies = self
            .call(RTM_GETLINK, 0, &request)
            .with_context(|| format!("link not found for interface {name}"))?;
        replies.first().and_then(|reply| Link::parse(reply)).context("empty netlink reply")
    }

    fn links(&self) -> Result<Vec<Link>> {
        let links = self.call(RTM_GETLINK, DUMP, &link(0, None))?;
        Ok(links.iter().filter_map(|link| Link::parse(link)).collect())
    }

    /// Sends one request, and returns the bodies of the replies.
    fn call(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let length = u32::try_from(HEADER + body.len()).map_err(io::Error::other)?.to_ne_bytes();
        let flags = (flags | REQUEST_AND_ACK).to_ne_bytes();
        net::send(
            &self.0,
            &[&length[..], &kind.to_ne_bytes(), &flags, &[0; 8], body].concat(),
            SendFlags::empty(),
        )?;
        let (mut replies, mut buffer) = (Vec::new(), vec![0; 32 << 10]);
        loop {
            let (length, _) = net::recv(&self.0, &mut buffer[..], RecvFlags::empty())?;
            for (kind, body) in records::<HEADER>(&buffer[..length]) {
                match (kind, body.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code))) {
                    (ERROR | DONE, 0) => return Ok(replies),
                    (ERROR | DONE, code) => return Err(io::Error::from_raw_os_error(-code)),
                    _ => replies.push(body.to_vec()),
                }
            }
        }
    }
}

impl Link {
    /// From a `struct ifinfomsg` and its attributes.
    fn parse(message: &[u8]) -> Option<Self> {
        let text = |value: &[u8]| String::from_utf8_lossy(value).trim_end_matches('\0').to_owned();
        let attributes = message.get(16..)?;
        let alternatives =
            values(attributes, IFLA_PROP_LIST).flat_map(|list| values(list, IFLA_ALT_IFNAME));
        Some(Self {
            index: message.get(4..8)?.try_into().ok()?,
            name: values(attributes, IFLA_IFNAME).next().map(text)?,
            alternative_names: alternatives.map(text).collect(),
        })
    }
}

/// A request to add or remove one.
fn alternative_name(index: [u8; 4], name: &str) -> Vec<u8> {
    let (mut request, mut list) = (link(i32::from_ne_bytes(index), None), Vec::new());
    push_attribute(&mut list, IFLA_ALT_IFNAME, format!("{name}\0").as_bytes());
    push_attribute(&mut request, IFLA_PROP_LIST | NESTED, &list);
    request
}

/// `struct ifinfomsg`, perhaps changing whether the interface is up.
fn link(index: i32, up: Option<bool>) -> Vec<u8> {
    let (flags, mask) = (u32::from(up == Some(true)), u32::from(up.is_some()));
    [[0; 4], index.to_ne_bytes(), flags.to_ne_bytes(), mask.to_ne_bytes()].concat()
}

fn push_attribute(message: &mut Vec<u8>, kind: u16, value: &[u8]) {
    message.extend(u16::try_from(value.len() + 4).unwrap_or(u16::MAX).to_ne_bytes());
    message.extend(kind.to_ne_bytes());
    message.extend(value);
    message.resize(message.len().next_multiple_of(4), 0);
}

/// Those of the attributes that have this type.
fn values(attributes: &[u8], wanted: u16) -> impl Iterator<Item = &[u8]> {
    let all = records::<4>(attributes);
    all.filter_map(move |(kind, value)| (kind & !NESTED == wanted).then_some(value))
}

/// Splits messages (a header of 16 bytes) or attributes (4). Both begin with a length and a type.
fn records<const SIZE: usize>(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (length, kind) = match *bytes.get(..SIZE)? {
            [a, b, c, d] => (u16::from_ne_bytes([a, b]).into(), [c, d]),
            [a, b, c, d, e, f, ..] => (u32::from_ne_bytes([a, b, c, d]) as usize, [e, f]),
            _ => return None,
        };
        let body = bytes.get(SIZE..length)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes(kind), body))
    })
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
