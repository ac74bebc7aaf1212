//! bulkweir.
