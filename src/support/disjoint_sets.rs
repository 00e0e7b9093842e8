//! Union-find over the numbers below a given count. The least member of a set represents it, so the
//! result does not depend on the order in which sets were joined.

/// Holds each number's parent. The least member of a set is its own parent.
pub(crate) struct DisjointSets(Vec<u32>);

impl DisjointSets {
    pub(crate) fn new(count: usize) -> Self {
        Self((0..count as u32).collect())
    }

    /// Returns the least member of the set that holds `member`, and halves the path to it.
    fn least(&mut self, mut member: u32) -> u32 {
        let parents = &mut self.0;
        while parents[member as usize] != member {
            parents[member as usize] = parents[parents[member as usize] as usize];
            member = parents[member as usize];
        }
        member
    }

    /// Merges the sets of two numbers. Returns false if they were already in the same set.
    pub(crate) fn join(&mut self, first: u32, second: u32) -> bool {
        let (first, second) = (self.least(first), self.least(second));
        self.0[first.max(second) as usize] = first.min(second);
        first != second
    }

    /// For each number, the least member of its set.
    pub(crate) fn into_least_members(mut self) -> Vec<u32> {
        // Every parent is less than its child, so one pass upwards flattens the trees.
        for member in 0..self.0.len() {
            self.0[member] = self.0[self.0[member] as usize];
        }
        self.0
    }
}
