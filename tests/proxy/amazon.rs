//! Signing for Amazon's services.
