//! The trees of an image's indexed layers, in memory, as the unpacker would make them on disk.
//!
//! Where the unpacker's result depends on the order of the tar, which an index need not keep, the
//! entry is refused.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::Source;
use crate::error::{Error, Result, excerpt};
use crate::layer::lean::{self, Beneath};
use crate::limits::{self, Budget, Limit, Limits};
use crate::tarball::Attributes;
use crate::work::Cancel;

/// The memory that a node takes beside its name, its path and its attributes: twice its size in a
/// list that grows, and its source or its map of children.
const NODE_WEIGHT: usize = 2 * size_of::<Node>() + 200;
const BLOCK: u64 = 4096;

/// An index into [`Forest::nodes`].
pub(super) type Id = usize;

pub(super) struct Forest {
    /// The first is a directory that holds the layers' roots.
    pub nodes: Vec<Node>,
    /// The space that the trees will take on disk, roughly.
    pub bytes: u64,
    /// How many entries the indexes have had, with the directories that they leave out.
    pub entries: u64,
    /// The newest layer's root and name. All later nodes are that layer's.
    root: Id,
    name: PathBuf,
    weight: usize,
    room: Limit,
    budget: Budget,
}

pub(super) struct Node {
    pub shape: Shape,
    pub attributes: Attributes,
    /// Its first name, from the forest's top.
    pub path: Box<Path>,
    pub parent: Id,
    pub links: u32,
}

pub(super) enum Shape {
    Directory(Directory),
    /// Of so many bytes. An empty one has no source.
    File(u64, Option<Box<Source>>),
    Symlink(Box<str>),
    /// With its device number.
    Special(FileType, u32),
}

#[derive(Default)]
pub(super) struct Directory {
    pub children: BTreeMap<Box<str>, Id>,
    pub is_opaque: bool,
    pub has_whiteouts: bool,
    is_unlisted: bool,
}

/// A layer beneath the newest.
pub(super) enum Lower<'a> {
    Stored(&'a Path),
    Indexed(Id),
}

impl Node {
    pub fn kind(&self) -> FileType {
        match self.shape {
            Shape::Directory(_) => FileType::Directory,
            Shape::File(..) => FileType::RegularFile,
            Shape::Symlink(_) => FileType::Symlink,
            Shape::Special(kind, _) => kind,
        }
    }

    fn directory(&self) -> Option<&Directory> {
        if let Shape::Directory(directory) = &self.shape { Some(directory) } else { None }
    }
}

fn plain_directory(is_unlisted: bool) -> (Shape, Attributes) {
    let directory = Directory { is_unlisted, ..Directory::default() };
    (Shape::Directory(directory), Attributes { mode: 0o755, ..Attributes::default() })
}

fn odd(why: &str) -> Error {
    Error::corrupt(why)
}

impl Forest {
    pub fn new(room: Limit, limits: Limits) -> Self {
        let ((shape, attributes), name) = (plain_directory(false), PathBuf::new());
        let top = Node { shape, attributes, path: name.clone().into(), parent: 0, links: 2 };
        let budget = Budget::new(limits);
        Self { nodes: vec![top], bytes: 0, entries: 0, root: 0, name, weight: 0, room, budget }
    }

    pub fn add_layer(&mut self, name: &str) -> Result<Id> {
        let (shape, attributes) = plain_directory(false);
        (self.root, self.name) = (self.make(0, name, shape, attributes)?, name.into());
        Ok(self.root)
    }

    /// Counts memory against the limit.
    pub fn weigh(&mut self, bytes: usize) -> Result<()> {
        self.weight += bytes;
        self.room.check(self.weight)
    }

    /// Those of the newest layer's files.
    pub fn sources(&mut self) -> impl Iterator<Item = &mut Source> {
        self.nodes[self.root..].iter_mut().filter_map(source_of)
    }

    /// That of the node which was added last.
    pub fn last_source(&mut self) -> Option<&mut Source> {
        self.nodes.last_mut().and_then(source_of)
    }

    /// `path` is clean.
    pub fn add(&mut self, path: &Path, shape: Shape, attributes: Attributes) -> Result<()> {
        let Some((parent, name)) = self.enter(path)? else { return Ok(()) };
        if let Some(hidden) = name.strip_prefix(".wh.") {
            return self.whiteout(parent, hidden, &shape);
        }
        let holds_users = matches!(shape, Shape::Directory(_) | Shape::File(..));
        let attributes = storable(attributes, holds_users)?;
        match (self.child(parent, name), &shape) {
            (Some(known), Shape::Directory(_))
                if self.nodes[known].attributes.xattrs.is_empty() =>
            {
                self.directory(known)?.is_unlisted = false;
                self.set_attributes(known, attributes)
            }
            _ => self.make(parent, name, shape, attributes).map(drop),
        }
    }

    pub fn link(&mut self, path: &Path, target: &Path, attributes: &Attributes) -> Result<()> {
        let Some((parent, name)) = self.enter(path)? else { return Ok(()) };
        let Beneath::Found(id) = self.find(self.root, target) else {
            return Err(odd("it is a hard link to a file that its layer does not list before it"));
        };
        let file = &mut self.nodes[id];
        let holds_users = file.kind() == FileType::RegularFile;
        if !holds_users || name.starts_with(".wh.") {
            return Err(odd("it is a hard link to what is not a regular file"));
        }
        if storable(attributes.clone(), holds_users)? != file.attributes {
            return Err(odd("it is a hard link whose attributes are not its file's"));
        }
        file.links += 1;
        limits::INDEX_LINKS.check(file.links)?;
        self.name_in(parent, name, id)
    }

    /// Gives each unlisted directory of the newest layer the attributes of the nearest one beneath.
    /// `lowers` come top-most first.
    pub fn inherit(&mut self, lowers: &[Lower<'_>], cancel: &Cancel) -> Result<()> {
        for id in self.root..self.nodes.len() {
            if self.nodes[id].directory().is_some_and(|directory| directory.is_unlisted) {
                cancel.check()?;
                let path = self.nodes[id].path.strip_prefix(&self.name).unwrap_or(&self.name);
                let found = self.nearest(path, lowers);
                if let Some(found) = found.map_err(|error| error.during(excerpt(path.display())))? {
                    self.set_attributes(id, storable(found, true)?)?;
                }
            }
        }
        Ok(())
    }

    fn nearest(&self, path: &Path, lowers: &[Lower<'_>]) -> Result<Option<Attributes>> {
        for lower in lowers {
            match lower {
                Lower::Stored(tree) => match lean::directory_in(tree, path)? {
                    Beneath::Found(directory) => return lean::attributes(&directory).map(Some),
                    Beneath::Blocked => break,
                    Beneath::Nothing => {}
                },
                Lower::Indexed(root) => match self.find(*root, path) {
                    Beneath::Found(id) if self.nodes[id].directory().is_some() => {
                        return Ok(Some(self.nodes[id].attributes.clone()));
                    }
                    Beneath::Nothing => {}
                    _ => return Err(odd("it is unlisted, and no directory in a lower layer")),
                },
            }
        }
        Ok(None)
    }

    /// It follows no symlink.
    fn find(&self, root: Id, path: &Path) -> Beneath<Id> {
        let mut id = root;
        for name in names(path) {
            match self.nodes[id].directory().map(|directory| directory.children.get(name)) {
                Some(Some(child)) => id = *child,
                Some(None) => return Beneath::Nothing,
                None => return Beneath::Blocked,
            }
        }
        Beneath::Found(id)
    }

    /// Makes what is missing of a path's parent. Returns that and the last name, if there is one.
    fn enter<'p>(&mut self, path: &'p Path) -> Result<Option<(Id, &'p str)>> {
        self.count()?;
        let (mut names, mut parent) = (names(path), self.root);
        let Some(last) = names.next_back() else { return Ok(None) };
        for (depth, name) in (1..).zip(names) {
            limits::PATH_DEPTH.check(depth + 1)?;
            parent = match self.child(parent, name) {
                Some(child) => child,
                None => {
                    self.count()?;
                    let (shape, attributes) = plain_directory(true);
                    self.make(parent, name, shape, attributes)?
                }
            };
        }
        Ok(Some((parent, last)))
    }

    fn count(&mut self) -> Result<()> {
        self.entries += 1;
        self.budget.entries.spend(1)
    }

    fn whiteout(&mut self, parent: Id, hidden: &str, shape: &Shape) -> Result<()> {
        match (hidden, shape) {
            ("" | "." | "..", _) => Err(odd("the whiteout names no file")),
            (_, Shape::File(_, Some(_))) => Err(odd("the whiteout has content")),
            (".wh..opq", _) => self.directory(parent).map(|directory| directory.is_opaque = true),
            _ => {
                self.directory(parent)?.has_whiteouts = true;
                let whiteout = Shape::Special(FileType::CharacterDevice, 0);
                self.make(parent, hidden, whiteout, Attributes::default()).map(drop)
            }
        }
    }

    fn make(&mut self, parent: Id, name: &str, shape: Shape, attributes: Attributes) -> Result<Id> {
        let (id, path) = (self.nodes.len(), self.nodes[parent].path.join(name));
        self.name_in(parent, name, id)?;
        let (size, text, links) = match &shape {
            Shape::Directory(_) => (BLOCK, 0, 2),
            Shape::File(size, _) => (*size, 0, 1),
            Shape::Symlink(text) => (0, text.len(), 1),
            Shape::Special(..) => (0, 0, 1),
        };
        self.nodes[parent].links += links - 1;
        self.budget.bytes.spend(size)?;
        self.bytes += size.next_multiple_of(BLOCK);
        // A directory's map starts with room for eleven children.
        self.weigh(NODE_WEIGHT * links as usize + path.as_os_str().len() + text)?;
        let (path, none) = (path.into(), Attributes::default());
        self.nodes.push(Node { shape, attributes: none, path, parent, links });
        self.set_attributes(id, attributes).map(|()| id)
    }

    fn name_in(&mut self, parent: Id, name: &str, id: Id) -> Result<()> {
        limits::INDEX_NAME.check(name.len())?;
        self.weigh(name.len() + 80)?;
        match self.directory(parent)?.children.insert(name.into(), id) {
            Some(_) => Err(odd("its layer has that name twice")),
            None => Ok(()),
        }
    }

    fn set_attributes(&mut self, id: Id, attributes: Attributes) -> Result<()> {
        let xattrs = attributes.xattrs.iter();
        self.weigh(xattrs.map(|(name, value)| name.len() + value.len() + 256).sum())?;
        self.nodes[id].attributes = attributes;
        Ok(())
    }

    fn child(&self, parent: Id, name: &str) -> Option<Id> {
        self.nodes[parent].directory()?.children.get(name).copied()
    }

    fn directory(&mut self, id: Id) -> Result<&mut Directory> {
        match &mut self.nodes[id].shape {
            Shape::Directory(directory) => Ok(directory),
            _ => Err(odd("its path leads through what is not a directory")),
        }
    }
}

fn source_of(node: &mut Node) -> Option<&mut Source> {
    if let Shape::File(_, source) = &mut node.shape { source.as_deref_mut() } else { None }
}

/// Every path here was made from text.
fn names(path: &Path) -> impl DoubleEndedIterator<Item = &str> {
    path.iter().filter_map(|name| name.to_str())
}

/// Leaves out the extended attributes that the unpacker does, `trusted.*` above all: a redirect of
/// the image's own could name another layer's file.
fn storable(mut attributes: Attributes, holds_users: bool) -> Result<Attributes> {
    // The unpacker's files would inherit from a default list.
    if attributes.xattrs.iter().any(|(name, _)| name.starts_with(b"system.")) {
        return Err(odd("it has an access control list"));
    }
    attributes.xattrs.retain(|(name, _)| {
        let is_label = name == davit_linux::selinux::ATTRIBUTE.as_bytes();
        (name.starts_with(b"security.") && !is_label) || (holds_users && name.starts_with(b"user."))
    });
    let mut size = 0;
    for (name, value) in &attributes.xattrs {
        if name.ends_with(b".") || name.starts_with(b"user.overlay.") {
            return Err(odd("it has an extended attribute that is nameless, or overlayfs's"));
        }
        limits::INDEX_NAME.check(name.len())?;
        size += name.len() + value.len() + 20;
    }
    limits::INDEX_XATTRS.check(size).map(|()| attributes)
}
