//! Compressed bodies.

use std::io::Read;

use bulkweir::bulk::{Encoding, Inflated, Inflater, gzip, inflate_start};
use bytes::Bytes;
use flate2::Compression;
use flate2::read::{DeflateEncoder, ZlibEncoder};

use crate::mutate::{Input, mutate_bytes};
use crate::seeds::{explore, pick};

/// Deflate cannot shrink anything by more.
const MAX_RATIO: usize = 1032;

fn read_all(mut encoder: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    encoder.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn inflating_ends_and_never_passes_its_step() {
    let lines = (0..40).map(|n| format!("{{\"index\":{{}}}}\n{{\"n\":{n}}}\n"));
    let plain = lines.collect::<String>().into_bytes();
    let samples = [
        (Encoding::Gzip, gzip([&plain])),
        (Encoding::Gzip, [gzip([&plain[..100]]), gzip([&plain[100..]])].concat()),
        (Encoding::Deflate, read_all(ZlibEncoder::new(&plain[..], Compression::best()))),
        (Encoding::Deflate, read_all(DeflateEncoder::new(&plain[..], Compression::fast()))),
    ];
    explore(5_000, |rng, findings| {
        let (encoding, sample) = &samples[rng.usize(..samples.len())];
        let mut input = Input(sample.clone());
        (0..rng.usize(..3)).for_each(|_| mutate_bytes(rng, &mut input.0, sample));
        let (compressed, step) = (Bytes::copy_from_slice(&input), pick(rng, &[7, 100, 4096]));
        let detail = || format!("{compressed:?} in steps of {step}");
        let (start, _) = inflate_start(*encoding, &compressed, step);
        findings.require("a start keeps to its limit", start.len() <= step, detail);
        let Some(mut inflater) = Inflater::new(*encoding, &compressed) else { return };
        let mut output = Vec::new();
        let end = (1..=compressed.len() * MAX_RATIO / step + 1).find_map(|steps| {
            let result = inflater.inflate(&mut output, step);
            findings.require("a step keeps to its size", output.len() <= steps * step, detail);
            (!matches!(result, Ok(Inflated::Partly))).then_some(result)
        });
        findings.require("inflating ends", end.is_some(), detail);
        let is_whole = matches!(end, Some(Ok(Inflated::Whole)));
        findings.reach("a stream is whole", is_whole);
        findings.reach("a stream is unfinished", matches!(end, Some(Ok(Inflated::Unfinished))));
        findings.reach("a stream is corrupt", matches!(end, Some(Err(_))));
        let is_restored = is_whole && output == plain;
        findings.require("a sample is restored", is_restored || *input != **sample, detail);
    });
}
