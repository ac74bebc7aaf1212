//! The limiter and fair queueing against the simulated node, in virtual time and with default
//! settings. Run with `--nocapture` for the figures, all of which are simulated.

mod isolation;
mod world;

use std::time::Duration;

use bulkweir::client::{Cap, Share};
use bulkweir::config::Limits;
use bulkweir_loadtest::node::Settings;

use self::world::{Setup, World, Writers};

const SMALL: Writers = Writers {
    count: 256,
    documents: 1,
    document_bytes: 250,
    indices: &["logs"],
    is_unbatched: false,
    own_keys: false,
    share: Share { weight: 1, cap: None },
};
/// Few documents for their bytes, which keeps the simulation cheap.
const LARGE: Writers = Writers { count: 48, documents: 10, document_bytes: 12_000, ..SMALL };

/// Slower than a real node in step with how few documents the writers send.
fn node(write_threads: usize, round_trip_ms: f64) -> Settings {
    Settings {
        write_threads,
        latency: Duration::from_secs_f64(round_trip_ms / 1000.0),
        shard_cost: Duration::from_millis(3),
        document_cost: Duration::from_micros(150),
        byte_cost: Duration::from_nanos(200),
        ..Settings::default()
    }
}

/// Documents per second over `seconds`, after `warm_up` seconds.
fn goodput(setup: &Setup, warm_up: f64, seconds: f64) -> f64 {
    let mut world = World::new(setup);
    world.run(warm_up);
    world.run(seconds).goodput()
}

/// The best of a sweep over fixed concurrency and batch size.
fn best_fixed(setup: &Setup, seconds: f64) -> f64 {
    let group = &setup.groups[0];
    let request_bytes = group.documents * group.document_bytes;
    let writers = group.count / setup.proxies;
    // A size that the load never reaches, or that no two requests fit into, adds nothing.
    let sizes =
        [16 << 10, 512 << 10, 8 << 20].into_iter().filter(|size| *size < writers * request_bytes);
    let sizes: Vec<usize> = sizes.chain([32 << 20]).collect();
    let slots = (0..).map(|power| 1 << power).take_while(|slots| *slots < writers * 2).take(9);
    let fixed = |slots, size| Setup {
        limits: Limits {
            in_flight: slots..=slots,
            batch_bytes: size..=size,
            ..setup.limits.clone()
        },
        ..setup.clone()
    };
    let sweep = slots.flat_map(|slots| sizes.iter().map(move |size| fixed(slots, *size)));
    sweep.map(|setup| goodput(&setup, seconds / 3.0, seconds)).fold(0.0, f64::max)
}

#[track_caller]
fn at_least(what: &str, share: f64, goodput: f64, of: f64) {
    println!("{what}: {goodput:.0} of {of:.0} documents a second, {:.2}", goodput / of);
    assert!(of > 0.0 && goodput >= share * of, "{what}: {goodput:.0} is under {share} of {of:.0}");
}

fn finds_the_operating_point(write_threads: usize) {
    for round_trip_ms in [0.2, 20.0, 100.0] {
        for (size, writers) in [("small", SMALL), ("large", LARGE)] {
            let setup = Setup::new(node(write_threads, round_trip_ms), 5, &[writers]);
            let what = format!("{write_threads} threads, {round_trip_ms} ms, {size} requests");
            let found = goodput(&setup, 10.0, 6.0);
            let seconds = if write_threads == 2 && size == "large" {
                30.0
            } else if write_threads == 2 {
                3.0
            } else {
                0.5 + round_trip_ms / 25.0
            };
            at_least(
                &format!("{what}, against direct"),
                0.9,
                found,
                goodput(&setup.direct(), 1.0, seconds),
            );
            at_least(
                &format!("{what}, against best fixed"),
                0.9,
                found,
                best_fixed(&setup, seconds),
            );
        }
    }
}

#[test]
fn finds_the_operating_point_of_a_small_node() {
    finds_the_operating_point(2);
}

#[test]
fn finds_the_operating_point_of_a_medium_node() {
    finds_the_operating_point(16);
}

#[test]
fn finds_the_operating_point_of_a_large_node() {
    finds_the_operating_point(128);
}

#[test]
fn a_short_queue_under_ten_times_its_load_is_kept_busy_and_rarely_full() {
    for (write_threads, queue_size, shards) in [(2, 10, 5), (16, 20, 5), (16, 4, 1)] {
        let node = Settings { queue_size, ..node(write_threads, 1.0) };
        let per_document = node.document_cost + node.byte_cost * LARGE.document_bytes as u32;
        let capacity = write_threads as f64 / per_document.as_secs_f64();
        let writers = Writers { count: 10 * (write_threads + queue_size), ..LARGE };
        let mut world = World::new(&Setup::new(node, shards, &[writers]));
        world.run(20.0);
        let settled = world.run(30.0);
        let what = format!("{write_threads} threads, a queue of {queue_size}, {shards} shards");
        println!("{what}: {} of {} batches rejected", settled.rejected_batches, settled.batches);
        at_least(&what, 0.9, settled.goodput(), capacity);
        assert!(settled.rejected_batches * 50 < settled.batches, "{what}");
        assert_eq!(settled.errors, 0, "{what}");
    }
}

/// Each batch pays for every shard that it touches, so with many shards a larger one is cheaper.
#[test]
fn batches_grow_for_an_index_with_many_shards() {
    let setup = Setup::new(node(2, 1.0), 30, &[Writers { count: 128, ..LARGE }]);
    let limits = Limits { batch_bytes: 1 << 20..=1 << 20, ..setup.limits.clone() };
    let fixed = goodput(&Setup { limits, ..setup.clone() }, 60.0, 60.0);
    at_least("30 shards, against the starting batch size", 1.1, goodput(&setup, 60.0, 60.0), fixed);
}

#[test]
fn batches_shrink_under_memory_pressure() {
    let setup = Setup::new(Settings { pressure_limit: 1 << 20, ..node(2, 1.0) }, 5, &[LARGE]);
    let mut world = World::new(&setup);
    world.run(10.0);
    let settled = world.run(20.0);
    assert_eq!(settled.errors, 0);
    at_least(
        "memory pressure, against best fixed",
        0.9,
        settled.goodput(),
        best_fixed(&setup, 6.0),
    );
}

#[test]
fn a_deep_queue_of_somebody_elses_is_no_reason_to_collapse() {
    for (size, writers) in [("small", SMALL), ("large", LARGE)] {
        let setup = Setup::new(Settings { foreign_queue: 1500, ..node(2, 1.0) }, 5, &[writers]);
        let what = format!("a foreign queue, {size} requests, against direct");
        at_least(&what, 1.0, goodput(&setup, 20.0, 60.0), goodput(&setup.direct(), 20.0, 60.0));
    }
}

#[test]
fn writers_that_cannot_merge_keep_their_deadline_behind_foreign_latency() {
    let setup = Setup::new(node(2, 3000.0), 5, &[Writers { count: 200, own_keys: true, ..SMALL }]);
    let [proxied, direct] =
        [setup.clone(), setup.direct()].map(|setup| World::new(&setup).run(120.0));
    println!("slowest answer: {:?}, direct {:?}", proxied.latency(0, 1.0), direct.latency(0, 1.0));
    assert!(proxied.errors == 0 && proxied.latency(0, 1.0) < Duration::from_secs(10));
    at_least("a key each, against direct", 0.9, proxied.goodput(), direct.goodput());
}

#[test]
fn steering_spreads_over_idle_threads() {
    let costly = Settings { document_cost: Duration::from_millis(1), ..node(16, 1.0) };
    let writers = Writers { count: 2, documents: 125, ..SMALL };
    let setup = Setup { steered: true, ..Setup::new(costly, 24, &[writers]) };
    at_least(
        "steered, against direct",
        0.9,
        goodput(&setup, 10.0, 10.0),
        goodput(&setup.direct(), 1.0, 10.0),
    );
}

#[test]
fn recovers_when_capacity_returns_and_when_an_outage_ends() {
    for (shards, queue_size) in [(5, 10_000), (1, 4)] {
        let writers = Writers { count: 128, ..LARGE };
        let mut world =
            World::new(&Setup::new(Settings { queue_size, ..node(16, 1.0) }, shards, &[writers]));
        world.run(15.0);
        let before = world.run(5.0).goodput();
        world.configure(|node| node.write_threads = 8);
        world.run(5.0);
        at_least("half the threads", 0.45, world.run(15.0).goodput(), before);
        world.configure(|node| node.write_threads = 16);
        world.run(5.0);
        at_least("capacity is back", 0.9, world.run(4.0).goodput(), before);
        world.is_reachable = false;
        world.run(40.0);
        world.is_reachable = true;
        world.run(5.0);
        at_least("the outage is over", 0.9, world.run(4.0).goodput(), before);
    }
}

#[test]
fn nothing_creeps_in_thirty_minutes_of_saturation() {
    let noisy = Settings { jitter: 0.9, ..node(2, 1.0) };
    let mut world = World::new(&Setup::new(
        noisy,
        5,
        &[Writers { document_bytes: 25_000, documents: 4, ..LARGE }],
    ));
    let mut five_minutes = || {
        let seconds: Vec<_> =
            (0..60).map(|_| (world.run(5.0).latency(0, 0.5), world.snapshot().limit)).collect();
        let mean_limit = seconds.iter().map(|it| it.1).sum::<usize>() as f64 / 60.0;
        (seconds.iter().map(|it| it.0).sum::<Duration>() / 60, mean_limit)
    };
    let periods = [(); 6].map(|()| five_minutes());
    println!("latency and limit, by five minutes: {periods:.1?}");
    // Noise moves the limit about among values that are equally good, which are 2 to 5 here.
    for (latency, limit) in periods {
        assert!(latency < periods[0].0.mul_f64(1.1) && limit < 5.0, "{periods:?}");
    }
}

#[test]
fn eight_proxies_share_a_node() {
    for (size, writers) in [("small", SMALL), ("large", Writers { count: 128, ..LARGE })] {
        let setup = Setup { proxies: 8, ..Setup::new(node(4, 1.0), 5, &[writers]) };
        let mut world = World::new(&setup);
        world.run(30.0);
        let settled = world.run(60.0);
        at_least(
            &format!("eight proxies, {size} requests"),
            0.9,
            settled.goodput(),
            best_fixed(&setup, 9.0),
        );
        let mut shares: Vec<_> =
            (0..8).map(|at| settled.goodput_of(|_, proxy| proxy == at)).collect();
        shares.sort_by(f64::total_cmp);
        at_least("the smallest share, against the largest", 0.5, shares[0], shares[7]);
    }
}

#[test]
fn a_small_write_overtakes_a_backfill() {
    let setup = Setup::new(node(2, 1.0), 5, &[LARGE, Writers { count: 1, ..SMALL }]);
    let [proxied, direct] = [setup.clone(), setup.direct()].map(|setup| {
        let mut world = World::new(&setup);
        world.run(10.0);
        world.run(60.0)
    });
    println!("p99: {:?}, direct {:?}", proxied.latency(1, 0.99), direct.latency(1, 0.99));
    assert!(proxied.latency(1, 0.99) * 3 < direct.latency(1, 0.99));
    at_least("the backfill, against direct", 1.0, proxied.goodput(), direct.goodput());
}

#[test]
fn clients_share_by_weight_and_not_by_their_number_of_writers() {
    let heavy = Writers { count: 100, share: Share { weight: 3, cap: None }, ..LARGE };
    let mut world =
        World::new(&Setup::new(node(2, 1.0), 5, &[Writers { count: 300, ..LARGE }, heavy]));
    world.run(20.0);
    let settled = world.run(60.0);
    let [light, heavy] = [0, 1].map(|at| settled.goodput_of(|group, _| group == at));
    assert!((2.5..3.5).contains(&(heavy / light)), "{heavy} against {light}");
}

#[test]
fn a_cap_holds_its_rate_and_leaves_the_others_theirs() {
    let cap = Cap { rule: Default::default(), rate: 50, documents: 10 };
    let capped =
        Writers { count: 8, documents: 10, share: Share { weight: 1, cap: Some(cap) }, ..SMALL };
    let mut world = World::new(&Setup::new(node(2, 1.0), 5, &[SMALL, capped]));
    world.run(10.0);
    let settled = world.run(20.0);
    let [others, capped] = [0, 1].map(|at| settled.goodput_of(|group, _| group == at));
    assert!((49.0..=51.0).contains(&capped), "{capped}");
    at_least(
        "beside a cap",
        0.9,
        others,
        goodput(&Setup::new(node(2, 1.0), 5, &[SMALL]), 10.0, 20.0),
    );
}
