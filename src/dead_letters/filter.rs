//! Chooses dead letters by index, client and error.

use clap::Args;

use crate::bulk::ErrorDetail;
use crate::config::Pattern;
use crate::store::Letter;

#[derive(Args)]
pub struct Filter {
    /// Only those for these indices; may be repeated
    #[arg(long = "index", value_name = "PATTERN", value_delimiter = ',')]
    indices: Vec<Pattern>,
    /// Only those of these clients; may be repeated
    #[arg(long = "client", value_name = "PATTERN", value_parser = Pattern::of_any_text)]
    clients: Vec<Pattern>,
    /// Only those with this status, or an error or cause of this type or reason; may be repeated
    #[arg(long = "error", value_name = "PATTERN", value_parser = Pattern::of_any_text)]
    errors: Vec<Pattern>,
}

/// No patterns allow all.
pub fn allows(patterns: &[Pattern], text: &str) -> bool {
    patterns.is_empty() || patterns.iter().any(|pattern| pattern.0.matches(text))
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        [&self.indices, &self.clients, &self.errors].iter().all(|it| it.is_empty())
    }

    pub fn matches(&self, letter: &Letter) -> bool {
        let has_error = |error: &ErrorDetail| {
            allows(&self.errors, &error.kind)
                || error.reason.as_ref().is_some_and(|it| allows(&self.errors, it))
        };
        allows(&self.indices, &letter.index)
            && allows(&self.clients, &letter.client)
            && (allows(&self.errors, &letter.status.to_string())
                || letter.error_detail().is_some_and(|error| error.chain().any(has_error)))
    }
}

/// Whether the cluster has denied the letter's client the right to write it, or never got to check.
/// The login of a replay may have more rights.
pub fn may_be_unauthorised(letter: &Letter) -> bool {
    let error = letter.error_detail().unwrap_or_default();
    (letter.status == 403 && error.kind != "cluster_block_exception")
        || (letter.user.is_some() && error.kind.starts_with("bulkweir_"))
}
