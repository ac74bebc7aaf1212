//! Layer: has the nodes asked for their cluster when that is due, so that calls go to only one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::call::{Call, Next, Outcome};
use super::client::{CONNECT_TIMEOUT, Client};
use super::nodes::{Login, Nodes};
use super::roster::Check;

/// The timeout of a check that calls are waiting for. Some clients leave after 5 s.
const BLOCKING_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn call(
    (nodes, client): (Arc<Nodes>, Arc<Client>),
    call: Call,
    next: impl Next,
) -> Outcome {
    if nodes.all.len() == 1 {
        return next.run(call).await;
    }
    if !nodes.has_healthy() && nodes.usable().any(|node| node.is_ejected()) {
        // The call will go to an ejected node, which may be back in another cluster.
        nodes.roster.lock().outdate();
    }
    let login = || match client.has_own_login() {
        true => Login::own(),
        false => nodes.known_login.lock().clone().unwrap_or_else(|| Login::of(&call)),
    };
    let due = || nodes.roster.lock().check_for(Instant::now(), || login().digest());
    match due() {
        Check::NotDue => {}
        Check::InBackground => {
            if let Ok(turn) = nodes.checking.clone().try_lock_owned() {
                let (nodes, login) = (nodes.clone(), login());
                tokio::spawn(async move {
                    nodes.identify_all(login, CONNECT_TIMEOUT).await;
                    drop(turn);
                });
            }
        }
        Check::BeforeCall => {
            let since = Instant::now();
            let mut last_unanswered = nodes.checking.lock().await;
            // If no node answered the check that this call has waited for, none will now.
            if due() == Check::BeforeCall && last_unanswered.is_none_or(|at| at < since) {
                let is_answered = nodes.identify_all(login(), BLOCKING_TIMEOUT).await;
                *last_unanswered = (!is_answered).then(Instant::now);
            }
        }
    }
    next.run(call).await
}
