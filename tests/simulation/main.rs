//! The real engine against the simulated node, in virtual time. A seed reproduces a run.

mod actions;
mod budget;
mod budget_shares;
mod checks;
mod clients;
mod cluster;
mod dead_shards;
mod driver;
mod faults;
mod history;
mod metrics;
mod once;
mod seeds;
mod shippers;
mod told;
mod world;

#[test]
fn the_engine_keeps_its_promises_under_faults() {
    seeds::explore(2000, |rng, findings| checks::all(&world::run(rng), findings));
}

#[test]
fn a_seed_reproduces_its_run() {
    seeds::explore(20, |rng, findings| {
        let [first, second] = [rng.clone(), rng.clone()].map(|mut rng| {
            let history = world::run(&mut rng);
            let batches = history.trips.into_iter();
            batches.map(|it| (it.sent - history.start, it.request.body)).collect::<Vec<_>>()
        });
        findings.require("the same batches leave at the same times", first == second, String::new);
    });
}
