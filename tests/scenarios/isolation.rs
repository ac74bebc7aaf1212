//! Merging across targets, and trouble that stays with its target.

use std::time::Duration;

use bulkweir::stats::TroubleCause;
use bulkweir_loadtest::node::{IndexState, Settings};

use crate::world::{Setup, World, Writers};
use crate::{SMALL, at_least, goodput, node};

const TWENTY: [&str; 20] = [
    "a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l", "m", "n", "o", "p", "q", "r", "s",
    "t",
];
const MIXED: Writers = Writers { count: 64, documents: 10, indices: &TWENTY, ..SMALL };
const ONSET: Duration = Duration::from_millis(2500);
const AFTERWARDS: Duration = Duration::from_secs(1);

/// One write costs much more than one document, as on a real node.
fn fast_node() -> Settings {
    Settings {
        document_cost: Duration::from_micros(40),
        shard_cost: Duration::from_millis(1),
        ..node(2, 1.0)
    }
}

#[test]
fn bulks_that_name_several_indices_merge() {
    for shards in [1, 3] {
        let setup = Setup::new(fast_node(), shards, &[MIXED]);
        let ideal =
            Setup::new(fast_node(), shards, &[Writers { count: 1, documents: 640, ..MIXED }]);
        let found = goodput(&setup, 10.0, 10.0);
        at_least("20 indices, against direct", 4.0, found, goodput(&setup.direct(), 1.0, 5.0));
        at_least("20 indices, against one bulk", 0.9, found, goodput(&ideal.direct(), 1.0, 5.0));
    }
}

/// The first group never names the index `a`, and the second does.
fn keeps_its_pace(what: &str, setup: &Setup, seconds: f64, fall_ill: impl Fn(&mut World, bool)) {
    let mut world = World::new(setup);
    world.run(4.0);
    let before = world.run(4.0);
    fall_ill(&mut world, true);
    let [onset, later] = [5.0, seconds].map(|seconds| world.run(seconds));
    let waits = [&onset, &later].map(|it| it.latency(0, 1.0));
    println!("{what}: longest waits {waits:.2?}");
    assert!(waits[0] < ONSET && waits[1] < AFTERWARDS, "{what}: {waits:?}");
    at_least(what, 0.9, later.group(0), before.group(0));
    assert_eq!(world.snapshot().troubled_targets.into_keys().collect::<Vec<_>>(), [Box::from("a")]);

    fall_ill(&mut world, false);
    world.run(8.0);
    at_least(&format!("{what}, once it is well"), 0.85, world.run(4.0).goodput(), before.goodput());
    assert!(world.snapshot().troubled_targets.is_empty());
}

#[test]
fn a_sick_index_holds_up_only_the_requests_that_name_it() {
    let others = Writers { count: 32, indices: &TWENTY[1..], ..MIXED };
    let loads = [
        ("mixed bulks", [others, Writers { count: 32, ..MIXED }]),
        ("single documents", [SMALL, Writers { indices: &["a"], ..SMALL }]),
    ];
    for (load, groups) in loads {
        let setup = Setup::new(fast_node(), 1, &groups);
        use IndexState::{Blocked, Healthy, Rejecting, Stalled};
        for state in [Stalled, Rejecting, Blocked] {
            keeps_its_pace(&format!("{load} beside {state:?}"), &setup, 10.0, |world, is_ill| {
                world.node.set_index_state(world.now, "a", if is_ill { state } else { Healthy })
            });
        }
        // Past the minute after which the cluster gives up on a primary.
        keeps_its_pace(&format!("{load} beside a dead shard"), &setup, 60.0, |world, is_ill| {
            world.node.set_primary(world.now, "a", 0, !is_ill)
        });
    }
}

#[test]
fn one_rejected_document_leaves_writers_that_cannot_merge_their_slots() {
    let others = Writers { count: 30, documents: 5, own_keys: true, ..SMALL };
    let hot = Writers { count: 1, indices: &["hot"], ..SMALL };
    let setup = Setup::new(node(16, 100.0), 1, &[others, hot]);
    let direct = World::new(&setup.direct()).run(10.0).group(0);
    // While it is the only index in use, its rejections look like the cluster's.
    for head_start in [0.0, 10.0] {
        let mut world = World::new(&setup);
        world.node.set_index_state(world.now, "hot", IndexState::Rejecting);
        world.pause(0, head_start);
        world.run(head_start + 3.0);
        at_least("beside a hot index, against direct", 0.9, world.run(20.0).group(0), direct);
        assert_eq!(world.snapshot().troubled_targets["hot"], TroubleCause::Rejecting);
    }
}

#[test]
fn a_target_in_trouble_gets_its_turn_while_healthy_writers_fill_a_fixed_limit() {
    let others = Writers { count: 30, own_keys: true, ..SMALL };
    let mut setup =
        Setup::new(node(16, 100.0), 1, &[others, Writers { count: 1, indices: &["hot"], ..SMALL }]);
    setup.limits.in_flight = 8..=8;
    let mut world = World::new(&setup);
    world.run(2.0);
    world.node.set_index_state(world.now, "hot", IndexState::Rejecting);
    world.run(1.0);
    world.node.set_index_state(world.now, "hot", IndexState::Healthy);
    assert!(world.run(2.0).group(1) > 0.0);
}

#[test]
fn a_fleet_on_a_stalled_index_leaves_slots_for_the_others() {
    let only_red = Writers { count: 600, own_keys: true, indices: &["red"], ..SMALL };
    let also_logs = Writers { documents: 30, indices: &["red", "logs"], ..only_red };
    // A fleet that was being served holds many slots at the moment of the stall.
    for (fleet, warm_up) in [(&only_red, 0.0), (&only_red, 20.0), (&also_logs, 0.0)] {
        let groups = [Writers { count: 1, ..SMALL }, fleet.clone()];
        let mut world = World::new(&Setup::new(node(128, 50.0), 1, &groups));
        world.run(warm_up);
        world.node.set_index_state(world.now, "red", IndexState::Stalled);
        // Nothing is served meanwhile, so every index that the fleet names is suspect.
        world.pause(0, 3.0);
        world.run(3.0);
        let beside = world.run(30.0);
        assert!(beside.latency(0, 1.0) < AFTERWARDS, "{:?}", beside.latency(0, 1.0));
        at_least("one writer beside the fleet", 0.9, beside.group(0), 1.0 / 0.054);
    }
}

#[test]
fn a_target_that_turns_everything_away_is_asked_seldom() {
    let fleet = Writers { count: 200, own_keys: true, indices: &["full"], ..SMALL };
    let mut world = World::new(&Setup::new(node(2, 1.0), 1, &[fleet]));
    world.node.set_index_state(world.now, "full", IndexState::Blocked);
    world.run(5.0);
    assert!(world.run(10.0).batches < 100);
    world.node.set_index_state(world.now, "full", IndexState::Healthy);
    assert!(world.run(3.0).goodput() * 3.0 >= 200.0);
}

#[test]
fn requests_that_cannot_merge_do_not_stop_the_others_from_merging() {
    let unbatched = Writers { count: 200, is_unbatched: true, ..SMALL };
    let setup = Setup::new(node(2, 1.0), 5, &[SMALL, unbatched]);
    let mut world = World::new(&setup);
    world.run(20.0);
    let [proxied, direct] = [world.run(30.0), World::new(&setup.direct()).run(30.0)];
    let merged_batches = proxied.batches as f64 - proxied.group(1) * 30.0;
    let batch_size = proxied.group(0) * 30.0 / merged_batches;
    println!("{batch_size:.0} requests a batch, limit {}", world.snapshot().limit);
    assert!(batch_size > 20.0, "{batch_size}");
    at_least("the merged, against direct", 1.0, proxied.group(0), direct.group(0));
    at_least("the unmerged, against direct", 1.0, proxied.group(1), direct.group(1));
}

#[test]
fn a_short_queue_under_mixed_bulks_is_no_worse_than_direct() {
    for queue_size in [4, 15, 40] {
        let setup = Setup::new(Settings { queue_size, ..fast_node() }, 1, &[MIXED]);
        let mut world = World::new(&setup);
        world.run(10.0);
        let settled = world.run(30.0);
        assert_eq!(settled.errors, 0);
        let unlimited = Setup::new(fast_node(), 1, &[MIXED]).direct();
        let what = format!("a queue of {queue_size}, against direct with no limit");
        at_least(&what, 1.0, settled.goodput(), goodput(&unlimited, 1.0, 5.0));
    }
}

#[test]
fn a_pause_of_the_whole_cluster_repeats_only_a_few_requests() {
    let mut world = World::new(&Setup::new(fast_node(), 1, &[MIXED]));
    world.run(10.0);
    let before = world.run(5.0).goodput();
    TWENTY.iter().for_each(|it| world.node.set_index_state(world.now, it, IndexState::Stalled));
    world.run(1.0);
    let repeats = world.run(20.0).batches;
    assert!(repeats <= 24, "{repeats}");
    TWENTY.iter().for_each(|it| world.node.set_index_state(world.now, it, IndexState::Healthy));
    world.run(1.0);
    at_least("after the pause", 0.9, world.run(5.0).goodput(), before);
}
