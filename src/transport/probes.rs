//! The task that sends the pings and checks that each node's health asks for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use super::checks::Checks;
use super::health::Condition;
use super::node::Node;
use super::nodes::Nodes;
use super::pings::Ping;
use super::roster::Role;
use crate::bulk::CallError;

const TICK: Duration = Duration::from_millis(200);
/// Long enough for a later ping to show that this one is lost.
const PING_TIMEOUT: Duration = Duration::from_secs(8);

pub async fn run(checks: Arc<Checks>) {
    loop {
        sleep(TICK).await;
        if checks.nodes.has_been_called() {
            checks.nodes.all().iter().for_each(|node| probe(&checks, node));
        }
    }
}

fn probe(checks: &Arc<Checks>, node: &Arc<Node>) {
    let (nodes, now, is_identified) = (&checks.nodes, Instant::now(), node.role() != Role::Unknown);
    let mut health = node.health.lock();
    let is_up = health.condition() == Condition::Up;
    let (is_silent, has_lost_ping) = (health.is_silent(now), health.poll_loss(now));
    let next_ping = health.poll_ping(now);
    // A single node can still be out from the time when there were several.
    let is_check_due = !(is_up && nodes.is_single()) && health.poll_check(now, is_identified);
    drop(health);

    if is_silent {
        nodes.eject(node, Condition::Silent, &"it does not answer");
    }
    if has_lost_ping {
        tracing::debug!(node = %node.url, "some connections have gone silent");
        nodes.client.close_idle();
    }
    if let Some(next_ping) = next_ping {
        tokio::spawn(ping(nodes.clone(), node.clone(), next_ping));
    }
    if is_check_due {
        let (checks, node) = (checks.clone(), node.clone());
        tokio::spawn(async move {
            let was_refused = checks.check(&node).await;
            node.health.lock().handle_checked(Instant::now(), was_refused);
        });
    }
}

async fn ping(nodes: Arc<Nodes>, node: Arc<Node>, ping: Ping) {
    let outcome = timeout(PING_TIMEOUT, nodes.client.ping(&node, ping.connection)).await;
    if let Ok(Err(error @ CallError::NeverSent(_))) = &outcome {
        nodes.eject(&node, Condition::Failing, error);
    }
    // These come from a gateway, in place of the node's answer.
    let is_answered = matches!(outcome, Ok(Ok(status)) if !matches!(status.as_u16(), 502..=504));
    node.health.lock().handle_ping_ended(Instant::now(), ping, is_answered);
}
