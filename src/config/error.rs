//! Why the settings cannot be used.

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot use the settings file {path}: {cause}")]
    File { path: PathBuf, cause: String },
    #[error("cannot use the variable {name}: {cause}")]
    Variable { name: String, cause: String },
    #[error("cannot use the setting `{name}`: {cause}")]
    Value { name: &'static str, cause: String },
}
