//! Two courses of events on a red index that take too long, or are too exact, for a black-box test.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkweir::bulk::{CallKind, Harmless, Route, read_actions};
use bulkweir::client::{Client, Profile};
use bulkweir::config::Settings;
use bulkweir::request::{Kind, Payload, Response};
use bulkweir_loadtest::message::Request;
use bulkweir_loadtest::node::{self, Fault, Model};
use http::Method;

use crate::cluster::{PLAIN, id_policy};
use crate::driver::{Driver, Mishap};

struct Run {
    now: Instant,
    driver: Driver<usize>,
    /// Strike the next batches.
    faults: Vec<Fault>,
    /// Each request's number, and whether all of it was stored.
    answers: Vec<(usize, bool)>,
}

impl Run {
    /// One of the index's two shards has no primary.
    fn new() -> Self {
        let (now, mut node) = (Instant::now(), Model::new(node::Settings::default(), 1));
        node.call(Method::PUT, &format!("/{PLAIN}"), r#"{"settings":{"number_of_shards":2}}"#);
        node.set_primary(now, PLAIN, 1, false);
        let limits = Settings::from_layer(Default::default()).unwrap().limits;
        let driver = Driver::new(now, &limits, 1, node, Duration::from_secs(120));
        Self { now, driver, faults: Vec::new(), answers: Vec::new() }
    }

    fn write(&mut self, number: usize, index: &str, documents: usize) {
        let action =
            |n| format!("{{\"index\":{{\"_index\":\"{index}\"}}}}\n{{\"n\":[{number},{n}]}}\n");
        let body: String = (0..documents).map(action).collect();
        let CallKind::Bulk(endpoint, _) = CallKind::read(&Method::POST, &"/_bulk".parse().unwrap())
        else {
            unreachable!()
        };
        let route = Route::new(endpoint, &Request::bulk("").headers, &Harmless::default()).unwrap();
        let client = Arc::new(Client::new("writer", Profile::default()));
        let actions = read_actions(body.as_bytes(), None).unwrap();
        let mut payload = Payload::new(client, route.into(), Kind::Bulk, body.into(), actions);
        payload.id_policies = vec![id_policy(PLAIN)];
        self.driver.write(self.now, payload, number);
    }

    fn pass(&mut self, seconds: f64) {
        let end = self.now + Duration::from_secs_f64(seconds);
        loop {
            self.driver.advance(self.now, |_| self.faults.pop().map(Mishap::AtNode));
            while let Some((number, answer)) = self.driver.poll_answer() {
                self.driver.deliver(self.now, &answer, true);
                let is_stored =
                    matches!(answer.response, Response::Items { summary, .. } if !summary.errors);
                self.answers.push((number, is_stored));
            }
            if self.now == end {
                return;
            }
            self.now = self.driver.poll_timeout().map_or(end, |due| due.clamp(self.now, end));
        }
    }
}

#[test]
fn a_re_send_leaves_a_shard_that_has_been_dead_for_a_minute() {
    let mut run = Run::new();
    // Nothing shows that the shard was dead before the first attempt, so its one document stays.
    let stuck = (0..).find(|&number| {
        run.write(number, PLAIN, 1);
        run.pass(0.5);
        run.answers.pop().is_none()
    });
    let (stuck, stored) = (stuck.unwrap(), run.driver.node.count(PLAIN));
    run.pass(62.0);
    assert_eq!(run.answers.pop(), Some((stuck, false)));
    run.write(stuck, PLAIN, 1);
    run.pass(5.0);
    assert_eq!(run.driver.metrics.get("borrowed_ids"), 1);
    assert_eq!(
        (run.answers.pop(), run.driver.node.count(PLAIN)),
        (Some((stuck, true)), stored + 1)
    );
}

#[test]
fn ids_do_not_move_once_a_repeat_has_gone_out_under_them() {
    let mut run = Run::new();
    run.write(0, PLAIN, 20);
    run.pass(1.5);
    // With the shard known to be dead, two requests share a batch whose reply is very late.
    run.write(1, PLAIN, 20);
    run.write(2, PLAIN, 20);
    run.faults.push(Fault::DelayReply(Duration::from_secs(3)));
    run.pass(0.2);
    run.driver.node.set_primary(run.now, PLAIN, 1, true);
    // The repeats are stored, and their replies are lost after the first attempt is back.
    let lost = Fault::All(vec![Fault::Close, Fault::DelayReply(Duration::from_secs(3))]);
    for number in 3..7 {
        run.write(number, "other", 1);
        run.pass(0.2);
    }
    run.faults = vec![lost; 2];
    run.pass(10.0);
    assert!(run.faults.is_empty(), "both requests were repeated");
    assert!(run.answers.iter().all(|(_, is_stored)| *is_stored) && run.answers.len() == 7);
    assert_eq!(run.driver.node.count(PLAIN), 60);
}
