//! Never worse than direct: modelled shippers meet the same fault with the proxy and without.

mod models;
mod paths;
mod shipper;
mod trouble;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bulkweir_loadtest::node::{Flavour, Model, Settings};
use fastrand::Rng;
use http::Method;

use self::models::{MODELS, Sends};
use self::paths::{Direct, Heard, Path, Proxied};
use self::shipper::{Document, Shipper, State};
use self::trouble::Episode;
use crate::actions::{Flaw, Tag, tag_of};
use crate::cluster::{EXPOSED, PLAIN, STEERED};
use crate::seeds::{self, Findings, one_in, pick};

/// Set in the tags of the documents that go to a shipper's second index.
const SECOND_INDEX_BIT: Tag = 1 << 20;
/// After the last answer, every delayed write has landed within this time.
const AFTERMATH: Duration = Duration::from_secs(5);

fn is_second(tag: Tag) -> bool {
    tag & SECOND_INDEX_BIT != 0
}

#[test]
fn a_shipper_fares_no_worse_through_the_proxy_than_direct() {
    seeds::explore(3000, |rng, findings| {
        let (now, episode, has_pipeline) = (Instant::now(), Episode::new(rng), one_in(rng, 5));
        let indices = pick(rng, &[[PLAIN, STEERED], [PLAIN, STEERED], [EXPOSED, PLAIN]]);
        let shippers: Vec<_> = (0..rng.u32(1..=4))
            .map(|number| {
                let model = pick(rng, &MODELS);
                let count = if model.sends == Sends::SingleDocument { 1 } else { rng.u32(2..=8) };
                let document = |nth| {
                    let is_second = nth >= count / 2;
                    let flaws = [None, Some(Flaw::Dropped), Some(Flaw::PipelineFails)];
                    Document {
                        tag: number * 100 + nth + if is_second { SECOND_INDEX_BIT } else { 0 },
                        index: indices[usize::from(is_second != (count == 1))],
                        text_bytes: episode.text_bytes(),
                        // An untouched bulk gets its items in the cluster's order.
                        flaw: pick(rng, &flaws)
                            .filter(|_| has_pipeline && model.sends != Sends::UnusualBulk),
                    }
                };
                Shipper::new(now, model, (0..count).map(document).collect())
            })
            .collect();
        let (flavour, seed) =
            (pick(rng, &[Flavour::OpenSearch, Flavour::Elasticsearch]), rng.u64(..));
        let node = || start_node(flavour, has_pipeline, &mut Rng::with_seed(seed));
        let direct = run(now, Direct::new(node()), shippers.clone(), episode);
        let proxied = run(now, Proxied::new(now, node(), seed), shippers, episode);
        for (direct, proxied) in direct.iter().zip(&proxied) {
            compare(episode, direct, proxied, findings);
        }
    });
}

fn start_node(flavour: Flavour, has_pipeline: bool, rng: &mut Rng) -> Model {
    let mut node =
        Model::new(Settings { flavour, log_writes: true, ..Settings::default() }, rng.u64(..));
    node.call(Method::PUT, "/_ingest/pipeline/p", r#"{"processors":[]}"#);
    let pipeline = if has_pipeline { "p" } else { "_none" };
    for index in [PLAIN, STEERED, EXPOSED] {
        let settings =
            format!(r#"{{"settings":{{"number_of_shards":4,"default_pipeline":"{pipeline}"}}}}"#);
        assert_eq!(node.call(Method::PUT, &format!("/{index}"), &settings).status, 200);
    }
    node
}

/// How one shipper's batch ended.
struct Outcome {
    shipper: Shipper,
    /// The ids under which the node holds each of its documents that a pipeline lets through.
    copies: BTreeMap<Tag, BTreeSet<String>>,
}

impl Outcome {
    fn lost(&self) -> usize {
        self.copies.values().filter(|ids| ids.is_empty()).count()
    }

    fn duplicates(&self) -> usize {
        self.copies.values().map(|ids| ids.len().saturating_sub(1)).sum()
    }
}

fn run(
    start: Instant,
    mut path: impl Path,
    mut shippers: Vec<Shipper>,
    episode: Episode,
) -> Vec<Outcome> {
    let (mut now, mut end) = (start, None);
    loop {
        let strike = |request: &_| episode.strike(now - start, request);
        for (number, shipper) in shippers.iter_mut().enumerate() {
            match shipper.state {
                State::SendsAt(at) if at <= now => {
                    path.send(now, number, shipper.send(now), &strike)
                }
                State::Waits(Some(until)) if until <= now => {
                    path.leave(now, number);
                    shipper.hear(now, Heard::TimedOut);
                }
                _ => {}
            }
        }
        for (number, heard) in path.advance(now, &strike) {
            shippers[number].hear(now, heard);
        }
        if shippers.iter().all(|shipper| shipper.state == State::Done) {
            end.get_or_insert(now + AFTERMATH);
        }
        let due = shippers.iter().filter_map(|shipper| match shipper.state {
            State::SendsAt(at) | State::Waits(Some(at)) => Some(at),
            _ => None,
        });
        match due.chain(path.poll_timeout()).min().filter(|next| end.is_none_or(|end| *next <= end))
        {
            Some(next) => now = now.max(next),
            None => break,
        }
        assert!(now < start + Duration::from_secs(3600), "the shippers never come to an end");
    }
    assert!(end.is_some(), "a shipper was never answered");
    let outcome = |shipper: Shipper| {
        let sound = shipper.documents.iter().filter(|document| document.flaw.is_none());
        let mut copies: BTreeMap<_, _> = sound.map(|it| (it.tag, BTreeSet::new())).collect();
        for write in path.node().writes() {
            if let Some(ids) = copies.get_mut(&tag_of(&write.action)) {
                ids.extend(write.action.id.clone());
            }
        }
        Outcome { shipper, copies }
    };
    shippers.into_iter().map(outcome).collect()
}

fn compare(episode: Episode, direct: &Outcome, proxied: &Outcome, findings: &mut Findings) {
    let shipper = &proxied.shipper;
    let story = || {
        let tell = |it: &Outcome| {
            let log = &it.shipper.log[..it.shipper.log.len().min(8)];
            format!("lost {}, duplicated {}, heard {log:?}", it.lost(), it.duplicates())
        };
        let (name, documents) = (shipper.model.name, &shipper.documents);
        format!(
            "{name} under {episode:?}\n  {documents:?}\n  direct: {}\n  proxied: {}",
            tell(direct),
            tell(proxied)
        )
    };
    let survives_direct = direct.lost() == 0 && !direct.shipper.gave_up;
    findings.require(
        "a shipper loses nothing to a fault that it survives direct",
        !survives_direct || proxied.lost() == 0,
        story,
    );
    findings.require(
        "a shipper makes no more duplicates in a fault that it survives direct",
        !survives_direct
            || episode.outlasts_an_attempt()
            || proxied.duplicates() <= direct.duplicates(),
        story,
    );
    for (tag, item) in &shipper.successes {
        let flaw = shipper.documents.iter().find(|it| it.tag == *tag).and_then(|it| it.flaw);
        let is_own = match (item.result.as_deref(), &item.id) {
            (Some("noop"), _) => flaw == Some(Flaw::Dropped),
            (_, Some(id)) => proxied.copies.get(tag).is_some_and(|ids| ids.contains(id)),
            (_, None) => false,
        };
        findings.require("a shipper is told only of its own successes", is_own, story);
    }
    findings.reach(shipper.model.name, survives_direct && direct.shipper.log.len() > 1);
    findings.reach("the proxy saves what is lost direct", direct.lost() > proxied.lost());
    findings.reach("the proxy prevents a duplicate", direct.duplicates() > proxied.duplicates());
}
