//! Why a target's id-less actions get no ids, and what the operator can do about it.

#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
pub enum UnprotectedReason {
    #[error("`ids` is `never` for it")]
    SwitchedOff,
    #[error("it is not a valid name to write to")]
    InvalidName,
    #[error("its index mode is `time_series`, which makes its own ids")]
    TimeSeries,
    #[error("its index mode is {0:?}, which is not known to keep ids")]
    UnknownMode(String),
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
    #[error("the cluster does not accept the credentials in use")]
    Unauthenticated,
    /// As on Elastic's Serverless.
    #[error("the cluster does not offer {0}")]
    NotOffered(&'static str),
    #[error("{0} could not be read")]
    Unreadable(&'static str),
    #[error(
        "its next index does not exist yet, and the templates may have changed since they were read"
    )]
    TemplatesOutdated,
    #[error("the cluster has not answered the look-up")]
    NoAnswer,
}

impl UnprotectedReason {
    /// Whether the cluster turned a call down, so that the same credentials need not ask again.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Forbidden(_) | Self::Unauthenticated | Self::NotOffered(_))
    }

    /// Whether it is known that ids from the proxy would be refused or of no use.
    pub fn is_about_index(&self) -> bool {
        matches!(
            self,
            Self::TimeSeries | Self::UnknownMode(_) | Self::ShardIgnoresId | Self::RequiresRouting
        )
    }

    /// Whether other credentials might get an answer. A gateway can refuse with any status.
    pub fn may_be_about_caller(&self) -> bool {
        self.is_refusal() || matches!(self, Self::Unreadable(_))
    }

    /// Whether it may go away without any change to an index, a template or a pipeline.
    pub fn may_pass(&self) -> bool {
        self.may_be_about_caller() || *self == Self::TemplatesOutdated
    }

    /// None of these may harm data if it is followed blindly. That rules out `ids = "always"`,
    /// which sends the documents of a time-series stream to its failure store, and the shipper's
    /// own ids where a pipeline would have set them.
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::SwitchedOff => "set `ids` to `auto`",
            Self::InvalidName => "correct the index name in the shipper",
            Self::TimeSeries => "none is needed: a document that is sent again gets the same id",
            Self::UnknownMode(_) | Self::RejectsIds => {
                "none: the proxy leaves the ids to the index"
            }
            Self::ShardIgnoresId => "turn off sort-field routing or adaptive shard selection",
            Self::RequiresRouting => "have the shipper send its own ids",
            Self::Pipeline { .. } => {
                "none is needed if the pipeline derives `_id` from the document; otherwise a \
                 re-send can make a second copy, as it can direct"
            }
            Self::Unauthenticated => {
                "correct the password or key of the proxy, or else of the client"
            }
            Self::Forbidden(_) => {
                "give the proxy or the client credentials with the cluster privilege `monitor`"
            }
            Self::NotOffered(_) => {
                "give the proxy or the client credentials with the privileges \
                 `view_index_metadata` and `read_pipeline`, and create the target before its first write"
            }
            Self::Unreadable(_) => "check that no gateway blocks or changes the proxy's look-ups",
            Self::TemplatesOutdated => "none: it is looked up again once the index exists",
            Self::NoAnswer => "none: the proxy keeps asking",
        }
    }
}
