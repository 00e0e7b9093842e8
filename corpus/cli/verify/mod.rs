//! Shows that the verifier can fail: each test damages a good output, and sees it caught.

mod code;
mod command;
mod data;
mod fixture;
mod reuse;
mod structure;
mod unwinding;
mod veneers;
