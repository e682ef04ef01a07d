//! Requests that the fallback admitted while their charges were on the way to Redis. Such a charge
//! may be counted both locally and in Redis, so its settlement must reach both.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    fallback::{LATE_STAMP, LOCAL_STAMP},
    transport::Exchange,
};
use crate::util::clock::SECOND;

const MAX_CHARGES: usize = 65_536;
/// How long a late charge can be settled: longer than nearly any request runs.
const LIFETIME: u64 = 3_600 * SECOND;
const STAMP_FLAGS: u64 = LOCAL_STAMP | LATE_STAMP;

#[derive(Default)]
pub(super) struct LateCharges {
    last_id: u64,
    charges: BTreeMap<u64, LateCharge>,
}

#[derive(Clone)]
pub(super) struct LateCharge {
    pub(super) exchange: Arc<Exchange>,
    /// Its stamp in the fallback's count.
    pub(super) local_stamp: u64,
    pub(super) admitted_at: u64,
}

pub(super) fn is_late_stamp(stamp: u64) -> bool {
    stamp & STAMP_FLAGS == STAMP_FLAGS
}

impl LateCharges {
    /// Returns the stamp that finds `charge`.
    pub(super) fn insert(&mut self, charge: LateCharge) -> u64 {
        self.last_id += 1;
        self.charges.insert(self.last_id, charge);
        if self.charges.len() > MAX_CHARGES {
            self.charges.pop_first();
        }
        STAMP_FLAGS | self.last_id
    }

    pub(super) fn get(&self, stamp: u64) -> Option<LateCharge> {
        self.charges.get(&(stamp & !STAMP_FLAGS)).cloned()
    }

    pub(super) fn remove_expired(&mut self, now: u64) {
        while let Some(oldest) = self.charges.first_entry()
            && oldest.get().admitted_at + LIFETIME < now
        {
            oldest.remove();
        }
    }
}
