//! Why a target's id-less actions get no ids, and what the operator can do about it.

#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
pub enum UnprotectedReason {
    #[error("`ids` is `never` for it")]
    SwitchedOff,
    #[error("it is not a valid name to write to")]
    InvalidName,
    #[error("its index mode is {0:?}, which makes its own ids")]
    Mode(String),
    #[error("its index chooses the shard without regard to the id")]
    ShardIgnoresId,
    #[error("its mapping requires routing")]
    RequiresRouting,
    #[error("the pipeline {pipeline:?} {hazard}")]
    Pipeline { pipeline: String, hazard: String, may_route: bool },
    #[error("it has refused or replaced an id")]
    RejectsIds,
    #[error("the credentials in use may not read {0}")]
    Forbidden(&'static str),
    #[error("the cluster does not offer {0}")]
    NotOffered(&'static str),
    #[error("{0} could not be read")]
    Unreadable(&'static str),
    #[error("the cluster has not answered the look-up")]
    NoAnswer,
}

impl UnprotectedReason {
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::SwitchedOff => "set `ids` to `auto`, or have the shipper send its own ids",
            Self::InvalidName => "correct the index name in the shipper",
            Self::Mode(_) | Self::RejectsIds => {
                "none: where the index derives its ids, a re-send is harmless"
            }
            Self::ShardIgnoresId => "turn off sort-field routing or adaptive shard selection",
            Self::RequiresRouting => "have the shipper send its own ids",
            Self::Pipeline { .. } => {
                "if an id from the proxy cannot change what it does, set `ids` to `always`"
            }
            Self::Forbidden(_) => {
                "give the client the cluster privilege `monitor`, give the proxy credentials that have it, or set `ids` to `always`"
            }
            Self::Unreadable(_) | Self::NotOffered(_) => {
                "if the target takes ids from its clients, set `ids` to `always`"
            }
            Self::NoAnswer => "none: the proxy keeps asking",
        }
    }
}
