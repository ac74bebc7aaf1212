//! The promises, as checks on a run's history. None of them looks inside the engine.

mod answers;
mod bounds;
mod branches;
mod copies;
mod neighbours;
mod order;

use crate::history::History;
use crate::seeds::Findings;

pub fn all(history: &History, findings: &mut Findings) {
    answers::check(history, findings);
    copies::check(history, findings);
    order::check(history, findings);
    neighbours::check(history, findings);
    bounds::check(history, findings);
    branches::count(history, findings);
}
