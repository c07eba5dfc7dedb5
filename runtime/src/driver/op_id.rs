//! The name of a request.

/// Names one request for as long as the core lives. Later requests have greater ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct OpId {
    pub(super) generation: u32,
    pub(super) key: u32,
}

impl OpId {
    /// As `user_data`. No id comes near `u64::MAX`, so a backend can use the top values itself.
    #[inline]
    pub(crate) fn to_bits(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.key)
    }

    #[inline]
    pub(crate) fn from_bits(bits: u64) -> OpId {
        OpId { generation: (bits >> 32) as u32, key: bits as u32 }
    }
}
