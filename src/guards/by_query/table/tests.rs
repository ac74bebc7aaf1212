#![allow(clippy::disallowed_methods)]

use super::*;
use crate::config::Settings;

/// Waiters are numbers. Each round is a second after the last.
struct Rig {
    table: TaskTable<u64>,
    rules: Arc<Rules>,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        let toml = "[[index]]\npattern = 'pages-*'\nby_query_tasks = 2\nby_query_rate = 50";
        let rules = Settings::from_layer(toml::from_str(toml).unwrap()).unwrap().rules;
        Self { table: TaskTable::default(), rules, now: Instant::now() }
    }

    fn enter(&mut self, url: &str) -> u64 {
        let call = ByQueryCall::read(&http::Method::POST, &url.parse().unwrap()).unwrap();
        let owner = Owner { account: Arc::default(), credentials: Arc::default() };
        self.table.enter(self.now, call, owner, Some(self.table.last_serial + 1))
    }

    /// What starts, and what is rethrottled, after the cluster has listed these ids and rates.
    fn round(&mut self, listed: Option<&[(&str, Option<f64>)]>) -> String {
        self.now += Duration::from_secs(1);
        let task = |(id, rate): &(&str, Option<f64>)| Listed {
            id: (*id).into(),
            kind: TaskKind::UpdateByQuery,
            indices: "pages-1".into(),
            rate: *rate,
            slices: None,
            done: 0,
            total: 0,
            age: Duration::ZERO,
        };
        let listing =
            listed.map(|it| Listing { tasks: it.iter().map(task).collect(), is_complete: true });
        self.table.reconcile(self.now, self.now, listing.as_ref(), &self.rules);
        let plan = self.table.plan(self.now, &self.rules);
        let starts = plan
            .starts
            .iter()
            .map(|(serial, rate)| format!("start {serial} at {:.0}", rate.unwrap()));
        let rethrottles = plan.rethrottles.iter().map(|it| {
            self.table.note_rate(it.serial, it.rate);
            format!("{} to {:.0}", it.id, it.rate)
        });
        starts.chain(rethrottles).collect::<Vec<_>>().join(", ")
    }
}

const DETACHED: &str = "/pages-1/_update_by_query?wait_for_completion=false";

#[test]
fn slots_are_handed_on_in_order_and_the_last_task_gets_the_whole_rate() {
    let mut rig = Rig::new();
    let [first, second, third] = [(); 3].map(|()| rig.enter(DETACHED));
    assert_eq!(rig.round(Some(&[])), "start 1 at 25, start 2 at 25");
    rig.table.leave(rig.now, first, Some("a".into()));
    // The list can have a task before its call has returned.
    assert!(!rig.round(Some(&[("a", Some(25.0)), ("b", Some(25.0))])).contains("start"));
    rig.table.leave(rig.now, second, Some("b".into()));
    assert_eq!(rig.table.status(rig.now, &rig.rules).running.len(), 2);
    assert!(rig.round(Some(&[("b", Some(25.0))])).starts_with("start 3 at 25"));
    rig.table.remove(third);
    assert_eq!(rig.round(Some(&[("b", Some(25.0))])), "b to 50");
}

#[test]
fn tasks_from_elsewhere_take_slots_and_are_never_sped_up() {
    let mut rig = Rig::new();
    rig.enter(DETACHED);
    assert_eq!(rig.round(Some(&[("fast", None), ("slow", Some(10.0))])), "fast to 40");
    assert_eq!(rig.round(Some(&[("slow", Some(10.0))])), "start 1 at 40");
}

#[test]
fn a_share_from_before_a_restart_is_no_ceiling_but_a_rate_set_by_hand_is() {
    let mut before = Rig::new();
    before.enter(DETACHED);
    before.enter(DETACHED);
    let half = before.table.plan(before.now, &before.rules).starts[0].1;
    let mut rig = Rig::new();
    assert_eq!(rig.round(Some(&[("a", half), ("b", half)])), "");
    assert_eq!(rig.round(Some(&[("a", half)])), "a to 50");
    for by_hand in [25.0, 25.0, 35.0] {
        assert_eq!(rig.round(Some(&[("a", Some(by_hand))])), "");
    }
    assert_eq!(rig.round(Some(&[("a", Some(200.0))])), "a to 50");
}

#[test]
fn a_blocking_call_is_found_in_the_list_and_keeps_its_slot_after_its_client_has_left() {
    let mut rig = Rig::new();
    let first = rig.enter("/pages-1/_update_by_query");
    assert_eq!(rig.round(Some(&[])), "start 1 at 50");
    rig.table.leave(rig.now, first, None);
    for _ in 0..2 {
        rig.enter("/*/_update_by_query?requests_per_second=5");
    }
    assert_eq!(rig.round(Some(&[("a", Some(50.0))])), "start 2 at 5, a to 45");
}

#[test]
fn a_task_that_cannot_be_followed_gives_up_its_slot_in_time() {
    let mut rig = Rig::new();
    let serials = [(); 3].map(|()| rig.enter(DETACHED));
    rig.round(None);
    rig.table.leave(rig.now, serials[0], Some("a".into()));
    let rounds = (1..100).find(|_| rig.round(None).contains("start 3"));
    assert_eq!(rounds, Some(UNSEEN_LIFETIME.as_secs()));
}
