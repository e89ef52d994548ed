//! Pulling and unpacking an image of the size and shape of a language's base image.

use std::io::Write;
use std::time::Duration;

use davit_tests::dice::Dice;
use davit_tests::image::{Blob, Image, Layer, digest};
use davit_tests::process::shell;
use davit_tests::registry::Registry;

use crate::contender::PULLERS;
use crate::report::Report;
use crate::stack::Stack;
use crate::timed;

/// How many files each layer has. As in real images, one layer is much of the whole.
const FILES: [u64; 6] = [3_500, 700, 5_600, 2_500, 1_300, 400];

/// The file that lists what the application reads before it is ready.
pub const READ_AT_START: &str = "etc/read-at-start";

pub struct Sample {
    /// The layers' archives, each with its gzip.
    layers: Vec<(Vec<u8>, Vec<u8>)>,
    /// The paths and sizes of one file in 40 of the two largest layers.
    read_at_start: Vec<(String, usize)>,
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn add_layer(image: &mut Image, tar: &[u8], packed: Vec<u8>) {
    image.config["rootfs"]["diff_ids"].as_array_mut().unwrap().push(digest(tar).into());
    let media_type = "application/vnd.oci.image.layer.v1.tar+gzip".into();
    image.layers.push(Blob { media_type, bytes: packed });
}

impl Sample {
    /// Most files are small, and a few hold most of the bytes. They shrink to about a quarter.
    pub fn generate() -> Self {
        let dice = Dice::new(5);
        let word = |_| {
            (0..3 + dice.roll(12))
                .map(|_| b'a' + dice.roll(26) as u8)
                .chain(*b" ")
                .collect::<Vec<_>>()
        };
        let words: Vec<_> = (0..1500).map(word).collect();
        let common = |_| words[dice.roll(1 + dice.roll(1500)) as usize].iter().copied();
        let text: Vec<u8> = (0..1 << 20).flat_map(common).collect();
        let mut read_at_start = Vec::new();
        let layer = |files| {
            let add = |layer: Layer, index: u64| {
                let size = dice.roll(if dice.roll(100) == 0 { 3_500_000 } else { 12_000 }) as usize;
                let start = dice.roll((text.len() - size) as u64) as usize;
                let path = format!("usr/{files}/{}/{}/{index}", index / 200, index / 10);
                if files > 3_000 && index.is_multiple_of(40) {
                    read_at_start.push((path.clone(), size));
                }
                layer.file(&path, &text[start..start + size])
            };
            let tar = (0..files).fold(Layer::default(), add).into_tar();
            let packed = gzip(&tar);
            (tar, packed)
        };
        Self { layers: FILES.map(layer).into(), read_at_start }
    }

    /// The sample on a busybox of its own, and how many bytes its application reads.
    pub fn application(self) -> (Image, usize) {
        let list: String =
            self.read_at_start.iter().map(|(path, _)| format!("/{path}\n")).collect();
        let mut image = Image::default().layer(Layer::busybox().file(READ_AT_START, list));
        self.layers.into_iter().for_each(|(tar, packed)| add_layer(&mut image, &tar, packed));
        (image, self.read_at_start.iter().map(|(_, size)| size).sum())
    }

    /// Pushes an image of `copies` times the sample, none of whose layers a stack has seen: each
    /// starts with a file of its own, in a gzip member of its own.
    pub async fn push(&self, registry: &Registry, name: &str, copies: usize) -> String {
        let mut image = Image::default();
        for (index, (tar, packed)) in
            self.layers.iter().cycle().take(self.layers.len() * copies).enumerate()
        {
            let mark = Layer::default().file(&format!("{name}-{index}"), "").into_tar();
            let mark = &mark[..512];
            add_layer(&mut image, &[mark, tar].concat(), [&gzip(mark)[..], packed].concat());
        }
        registry.push(&format!("{name}:v1"), &image).await;
        format!("registry.test/{name}:v1")
    }

    fn describe(&self) -> String {
        let mebibytes = |size: fn(&(Vec<u8>, Vec<u8>)) -> usize| {
            self.layers.iter().map(size).sum::<usize>() >> 20
        };
        let (unpacked, packed) =
            (mebibytes(|layer| layer.0.len()), mebibytes(|layer| layer.1.len()));
        format!(
            "The pulled image: {} gzip layers, {packed} MiB, {} files, {unpacked} MiB unpacked",
            FILES.len(),
            FILES.iter().sum::<u64>()
        )
    }
}

/// It starts on a clean disk, so that no pull pays for what another left unwritten.
pub async fn time_pull(stack: &Stack, image: &str) -> Duration {
    shell("sync --file-system $SCRATCH");
    timed(stack.client.pull(image)).await.1
}

pub async fn measure(report: &mut Report, registry: &Registry) {
    let (sample, stacks) = (Sample::generate(), Stack::all(&PULLERS).await);
    report.note(sample.describe());
    for round in 0..3 {
        let image = sample.push(registry, &format!("pull-{round}"), 1).await;
        for stack in &stacks {
            report.add_time(
                "Pull and unpack; only davit syncs",
                stack.contender,
                time_pull(stack, &image).await,
            );
        }
    }
}
