//! A charge's stamp: its time in bits 0 to 51, and its key's reset generation in bits 52 to 62.
//! Bit 63 is left to the backend.
//!
//! The generation is 0 until the key is reset, and then counts resets from 1 to 2,047, wrapping. It
//! orders a charge and a reset, even within one microsecond.

const TIME_BITS: u32 = 52;
const MAX_TIME: u64 = (1 << TIME_BITS) - 1;
pub(crate) const MAX_GENERATION: u16 = (1 << 11) - 1;

#[inline]
pub(crate) fn pack(time: u64, generation: u16) -> u64 {
    u64::from(generation & MAX_GENERATION) << TIME_BITS | time.min(MAX_TIME)
}

/// The time and the generation.
pub(crate) fn unpack(stamp: u64) -> (u64, u16) {
    (stamp & MAX_TIME, (stamp >> TIME_BITS) as u16 & MAX_GENERATION)
}
