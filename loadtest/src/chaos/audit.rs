//! Sets what clients were told against what the node holds.

use serde::Deserialize;

use super::{Chaos, Findings, Workload};
use crate::shipper::Fate;

/// The answers for one document: in each mask, one bit per step.
#[derive(Clone, Copy, Default)]
pub(super) struct History {
    acknowledged: u16,
    unknown: u16,
    failed: u16,
}

impl History {
    pub fn record(&mut self, step: u8, fate: Fate) {
        *match fate {
            Fate::Acknowledged => &mut self.acknowledged,
            Fate::Unknown => &mut self.unknown,
            Fate::NotWritten => &mut self.failed,
        } |= 1 << step;
    }
}

#[derive(Deserialize)]
pub(super) struct Stored {
    serial: usize,
    /// The step that wrote it, or a counter's value.
    n: u64,
}

pub(super) fn audit(
    chaos: &Chaos,
    histories: &[History],
    stored: &[Stored],
    findings: &mut Findings,
) {
    // Per serial: the number of copies, and `n` of one of them.
    let mut found = vec![(0u64, 0u64); histories.len()];
    for document in stored {
        match found.get_mut(document.serial) {
            Some(slot) => *slot = (slot.0 + 1, document.n),
            None => findings.duplicated += 1,
        }
    }
    for ((serial, history), (copies, n)) in (0..).zip(histories).zip(found) {
        let [acknowledged, unknown, failed] =
            [history.acknowledged, history.unknown, history.failed]
                .map(|steps| u64::from(steps.count_ones()));
        findings.acknowledged += acknowledged;
        findings.unknown += unknown;
        findings.failed += failed;
        findings.unsent += u64::from(chaos.workload.steps()) - acknowledged - unknown - failed;
        let effects = if chaos.workload == Workload::Counters { n } else { copies };
        findings.stored += effects;
        if chaos.workload == Workload::Sequences {
            findings.duplicated += copies.saturating_sub(1);
            audit_sequence(
                history,
                (copies > 0).then_some(n),
                |step| chaos.deletes(serial, step),
                findings,
            );
        } else {
            findings.lost += acknowledged.saturating_sub(effects);
            findings.duplicated += effects.saturating_sub(acknowledged + unknown);
        }
    }
}

/// The document must be as its last acknowledged step left it, or an unknown one after that.
fn audit_sequence(
    history: &History,
    stored_step: Option<u64>,
    deletes: impl Fn(u8) -> bool,
    findings: &mut Findings,
) {
    let Some(last) = history.acknowledged.checked_ilog2().map(|step| step as u8) else {
        return;
    };
    let explains = |step: u8| stored_step == (!deletes(step)).then_some(step.into());
    let later_unknown = (last..16).filter(|step| history.unknown >> step & 1 == 1);
    if later_unknown.chain([last]).any(explains) {
        return;
    }
    if stored_step.is_none() && !(0..last).any(&deletes) {
        findings.lost += 1;
    } else {
        findings.misordered += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sequence_must_end_as_its_last_acknowledged_or_a_later_unknown_step() {
        // Step 2 is a delete. Expected: (lost, misordered).
        for (acknowledged, unknown, stored, expected) in [
            (0b1111, 0, Some(3), (0, 0)),
            (0b1111, 0, Some(1), (0, 1)),
            (0b1111, 0, None, (0, 1)),
            (0b0111, 0, None, (0, 0)),
            (0b0111, 0, Some(1), (0, 1)),
            (0b0011, 0, None, (1, 0)),
            (0b0011, 0b100, None, (0, 0)),
            (0b0010, 0b001, Some(0), (0, 1)),
        ] {
            let mut findings = Findings::default();
            audit_sequence(
                &History { acknowledged, unknown, failed: 0 },
                stored,
                |step| step == 2,
                &mut findings,
            );
            assert_eq!(
                (findings.lost, findings.misordered),
                expected,
                "{acknowledged:b} {unknown:b} {stored:?}"
            );
        }
    }
}
