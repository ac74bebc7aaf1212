//! Chooses dead letters by index, client and error.

use clap::Args;

use crate::bulk::ErrorDetail;
use crate::config::Pattern;
use crate::store::Letter;

#[derive(Args)]
pub struct Writers {
    /// Only those for these indices; may be repeated
    #[arg(long = "index", value_name = "PATTERN", value_delimiter = ',')]
    indices: Vec<Pattern>,
    /// Only those of these clients; may be repeated
    #[arg(long = "client", value_name = "PATTERN", value_parser = Pattern::of_any_text)]
    clients: Vec<Pattern>,
}

#[derive(Args)]
pub struct Filter {
    #[command(flatten)]
    writers: Writers,
    /// Only those with this status, or an error or cause of this type or reason; may be repeated
    #[arg(long = "error", value_name = "PATTERN", value_parser = Pattern::of_any_text)]
    errors: Vec<Pattern>,
}

fn allows(patterns: &[Pattern], text: &str) -> bool {
    patterns.is_empty() || patterns.iter().any(|pattern| pattern.0.matches(text))
}

impl Writers {
    pub fn matches(&self, index: &str, client: &str) -> bool {
        allows(&self.indices, index) && allows(&self.clients, client)
    }
}

impl Filter {
    pub fn is_empty(&self) -> bool {
        self.writers.indices.is_empty() && self.writers.clients.is_empty() && !self.names_errors()
    }

    pub fn names_errors(&self) -> bool {
        !self.errors.is_empty()
    }

    pub fn matches(&self, letter: &Letter) -> bool {
        let has_error = |error: &ErrorDetail| {
            allows(&self.errors, &error.kind)
                || error.reason.as_ref().is_some_and(|it| allows(&self.errors, it))
        };
        self.writers.matches(&letter.index, &letter.client)
            && (allows(&self.errors, &letter.status.to_string())
                || letter.error_detail().is_some_and(|error| error.chain().any(has_error)))
    }
}
