//! Choosing the addresses of sections.

use crate::{LinkError, LinkGraph, Protection, SectionId};

/// A section that needs an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SectionRequest {
    /// Which section.
    pub section: SectionId,
    /// Its size in bytes.
    pub size: u64,
    /// The power of two that its address must be a multiple of.
    pub alignment: u64,
    /// Its protection.
    pub protection: Protection,
}

/// Chooses the addresses of sections that are neither fixed nor link-only.
pub trait Placement {
    /// Lets the placement look at the pruned graph, before the first request of a layout.
    fn prepare(&mut self, _graph: &LinkGraph<'_>) {}

    /// Returns an address for each request. Requests are the sections that are not placed yet,
    /// in order of creation. Whenever a hook, relaxation or a new veneer changes a size, the same
    /// sections are requested again, and the new answer replaces the earlier one.
    fn place(&mut self, requests: &[SectionRequest]) -> Result<Vec<u64>, LinkError>;
}

/// Places sections one after another, starting a new page whenever the protection changes.
/// Empty sections take no room and open no page. Used for a later layout of the same graph, it
/// goes on where it stopped.
#[derive(Clone, Debug)]
pub struct Sequential {
    start: u64,
    page_size: u64,
    /// Each section that took room, with its end.
    placed: Vec<(SectionRequest, u64)>,
}

impl Sequential {
    /// Places sections from `start` upwards.
    pub fn new(start: u64, page_size: u64) -> Self {
        Self {
            start,
            page_size,
            placed: Vec::new(),
        }
    }

    fn place_one(&mut self, request: SectionRequest) -> Option<u64> {
        let free = match self.placed.last() {
            None => self.start,
            Some(&(last, end)) if last.protection == request.protection || request.size == 0 => end,
            Some(&(_, end)) => end.checked_next_multiple_of(self.page_size.max(1))?,
        };
        let address = free.checked_next_multiple_of(request.alignment)?;
        if request.size != 0 {
            let end = address.checked_add(request.size)?;
            self.placed.push((request, end));
        }
        Some(address)
    }
}

impl Placement for Sequential {
    fn place(&mut self, requests: &[SectionRequest]) -> Result<Vec<u64>, LinkError> {
        // Forget earlier answers for these sections, but not those of earlier layouts.
        if let Some(first) = requests.first() {
            self.placed
                .retain(|(earlier, _)| earlier.section < first.section);
        }
        let addresses = requests.iter().map(|&request| self.place_one(request));
        addresses
            .collect::<Option<_>>()
            .ok_or_else(|| LinkError::Placement("the address space is full".into()))
    }
}
