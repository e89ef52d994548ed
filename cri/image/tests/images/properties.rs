//! Seeded properties of the two parsers that meet strangers' bytes first.

use std::io::{BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Component;

use davit_image::tarball::{Attributes, Entry, Kind, Reader};
use davit_image::{Error, ErrorKind, Reference};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::harness::{Tar, assert_fails};

pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

/// Reads through a buffer of an awkward size.
fn read(archive: &[u8]) -> Result<Vec<(Entry, Vec<u8>)>, Error> {
    let mut reader = Reader::new(BufReader::with_capacity(333, archive));
    let mut entries = Vec::new();
    while let Some(entry) = reader.next_entry()? {
        let mut content = Vec::new();
        reader.read_to_end(&mut content)?;
        entries.push((entry, content));
    }
    Ok(entries)
}

#[derive(Clone, Debug)]
struct File {
    path: Vec<u8>,
    content: Vec<u8>,
    attributes: Attributes,
    name_in_pax: bool,
}

prop_compose! {
    fn file()(
        names in vec(vec(48u8.., 1..90), 1..5),
        content in vec(any::<u8>(), 0..1100),
        (id, mode, nanoseconds) in (0..u32::MAX, 0..0o10000u32, 0..1_000_000_000i64),
        values in vec(vec(prop_oneof![Just(b'\n'), Just(b'='), any::<u8>()], 0..120), 0..3),
        name_in_pax: bool,
    ) -> File {
        let xattrs = values.into_iter().map(|value| (b"user.x".to_vec(), value)).collect();
        let attributes = Attributes { uid: id, gid: id, mode, mtime: (7, nanoseconds), xattrs };
        File { path: names.join(&b'/'), content, attributes, name_in_pax }
    }
}

fn write(files: &[File]) -> Vec<u8> {
    let add = |tar: Tar, File { path, content, attributes, name_in_pax }: &File| {
        let mtime = format!("7.{:09}", attributes.mtime.1);
        let mut records = vec![("mtime", mtime.as_bytes())];
        records
            .extend(attributes.xattrs.iter().map(|(_, value)| ("SCHILY.xattr.user.x", &value[..])));
        records.extend(name_in_pax.then_some(("path", &path[..])));
        let name = if *name_in_pax { b"other" } else { &path[..] };
        tar.pax(&records).file(name, content).owned(attributes.mode, attributes.uid.into())
    };
    files.iter().fold(Tar::new(), add).finish()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn what_is_written_to_a_tar_is_read_back(files in vec(file(), 0..5)) {
        let entries = read(&write(&files)).unwrap();
        prop_assert_eq!(entries.len(), files.len());
        for ((entry, content), file) in entries.into_iter().zip(files) {
            prop_assert_eq!(entry.path.as_os_str().as_bytes(), file.path);
            prop_assert_eq!(entry.kind, Kind::File(content.len() as u64));
            prop_assert_eq!((entry.attributes, content), (file.attributes, file.content));
        }
    }

    #[test]
    fn a_cut_tar_is_an_error_or_a_prefix_of_whole_entries(files in vec(file(), 1..4), cut: usize) {
        let archive = write(&files);
        match read(&archive[..cut % archive.len()]) {
            Ok(entries) => prop_assert!(read(&archive).unwrap().starts_with(&entries)),
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Corrupt),
        }
    }

    #[test]
    fn no_header_yields_a_path_that_climbs(
        path in "[./a]{0,30}",
        kind in "[0-7SLKxgV]",
        changes in vec((100..512usize, any::<u8>()), 0..4),
    ) {
        let tar = Tar::new().entry(kind.as_bytes()[0], &path, path.as_bytes(), path.as_bytes());
        let tar = tar.edit(|header| {
            changes.iter().for_each(|(at, byte)| header.as_mut_bytes()[*at] = *byte);
        });
        for (entry, _) in read(&tar.file("next", "").finish()).unwrap_or_default() {
            let target = if let Kind::HardLink(target) = entry.kind { target } else { "".into() };
            let mut components = entry.path.components().chain(target.components());
            prop_assert!(components.all(|component| matches!(component, Component::Normal(_))));
        }
    }

    #[test]
    fn a_reference_made_by_the_grammar_keeps_its_parts(
        registry in "(localhost|[a-z]{1,5}\\.[a-z](-{0,2}[0-9])?|\\[::1\\])(:[1-9][0-9]{0,3})?",
        repository in "[a-z0-9]{1,4}((\\.|_|__|-{1,3}|/)[a-z0-9]{1,4}){0,5}",
        tag in "[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}",
        digest in "(@sha256:[0-9a-f]{64}|@sha512:[0-9a-f]{128})?",
    ) {
        let text = format!("{registry}/{repository}:{tag}{digest}");
        let reference: Reference = text.parse().unwrap();
        let version = if digest.is_empty() { format!(":{tag}") } else { digest };
        prop_assert_eq!(reference.to_string(), format!("{registry}/{repository}{version}"));
        prop_assert_eq!((reference.registry(), reference.repository()), (&*registry, &*repository));
    }

    #[test]
    fn any_text_is_refused_or_names_what_its_full_form_names(
        text in "[ab1A.:/@_ ?#é-]{0,8}|[ab1.:/]{0,12}",
    ) {
        match text.parse::<Reference>() {
            Ok(name) => prop_assert_eq!(name.to_string().parse::<Reference>().unwrap(), name),
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::InvalidReference),
        }
    }
}

#[test]
fn a_pax_size_is_for_the_next_real_entry_only() {
    let hidden = Tar::new().file("smuggled", "").finish();
    let tar = Tar::new()
        .pax(&[("size", hidden.len().to_string().as_bytes())])
        .file("n".repeat(150), &hidden)
        .edit(|header| header.set_size(0))
        .file("next", "1");
    let contents: Vec<_> =
        read(&tar.finish()).unwrap().into_iter().map(|(_, content)| content).collect();
    assert_eq!(contents, [hidden, b"1".to_vec()]);
}

#[test]
fn short_names_are_completed_and_bad_ones_explained() {
    for (short, full) in [
        ("org/app:1", "docker.io/org/app:1"),
        ("index.docker.io/app", "docker.io/library/app:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("localhost/app", "localhost/app:latest"),
        ("Host/app", "Host/app:latest"),
    ] {
        assert_eq!(short.parse::<Reference>().unwrap().to_string(), full);
    }
    for (bad, words) in [
        ("", "empty"),
        ("App", "lowercase"),
        ("app:", "a tag is"),
        ("app@sha256:12", "64 lowercase hex digits"),
        ("https://host/app", "URL scheme"),
        ("host:99999/app", "port"),
        ("a/../b", "a repository is"),
        ("user:hunter2@host/app", "\"...@host/app\""),
        (&"a".repeat(64), "image id"),
        (&"z".repeat(256), "255"),
    ] {
        assert_fails(bad.parse::<Reference>(), ErrorKind::InvalidReference, words);
    }
}
