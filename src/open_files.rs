//! Shares out the process's limit on open files, so that no one use can leave the others none.

/// For the standard streams, the listeners, the runtime, name look-ups and reading settings.
const OTHER_FILES: usize = 32;
/// For calls that are no connected client's: look-ups, polls, and batches whose clients have left.
const OWN_CALLS: usize = 16;
/// Writes share connections to the cluster, so many clients need no more than this kept for them.
const ENOUGH_UPSTREAM: usize = 2048;

/// The most connections of each kind.
#[derive(Debug, Eq, PartialEq)]
pub struct ConnectionLimits {
    pub clients: usize,
    pub admin: usize,
    pub upstream: usize,
}

impl ConnectionLimits {
    /// Every client may be in a call that needs a connection to the cluster, so where files are
    /// few it counts twice.
    pub fn within(open_files: usize, max_connections: usize) -> Self {
        let admin = (open_files / 16).clamp(2, 256);
        let rest = open_files.saturating_sub(OTHER_FILES + admin);
        let clients = (rest.saturating_sub(OWN_CALLS) / 2)
            .max(rest.saturating_sub(ENOUGH_UPSTREAM))
            .clamp(1, max_connections);
        Self { clients, admin, upstream: rest.saturating_sub(clients).max(1) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_fit_the_files_and_the_setting() {
        for open_files in [64, 256, 1024, 1 << 20] {
            let limits = ConnectionLimits::within(open_files, 16_384);
            assert!(limits.clients + limits.admin + limits.upstream + OTHER_FILES <= open_files);
            assert!(limits.clients < limits.upstream);
        }
        assert_eq!(ConnectionLimits::within(20_000, 16_384).clients, 16_384);
    }
}
