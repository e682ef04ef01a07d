//! The increases of one charge. Each counts from its own time, so a refund must name it by its own
//! stamp, or it would miss those that fell in a later window or calendar period.

/// Beyond this many, the two oldest merge under the older stamp.
const MAX_INCREASES: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Increase {
    pub(super) stamp: u64,
    pub(super) amount: u32,
}

#[derive(Default)]
pub(super) struct Increases {
    /// Oldest first.
    list: Vec<Increase>,
    /// How many refunds have been taken. An increase that is answered after one is not recorded,
    /// since that refund may have covered it.
    pub(super) refund_count: u32,
}

impl Increases {
    pub(super) fn record(&mut self, increase: Increase) {
        self.list.push(increase);
        if self.list.len() > MAX_INCREASES {
            self.list[0].amount += self.list.remove(1).amount;
        }
    }

    /// Removes up to `refund` from the latest increases, and returns the parts removed.
    pub(super) fn take(&mut self, mut refund: u32) -> Vec<Increase> {
        self.refund_count += u32::from(refund > 0);
        let mut parts = Vec::new();
        while refund > 0
            && let Some(latest) = self.list.last_mut()
        {
            let amount = refund.min(latest.amount);
            parts.push(Increase { amount, ..*latest });
            (refund, latest.amount) = (refund - amount, latest.amount - amount);
            self.list.pop_if(|latest| latest.amount == 0);
        }
        parts
    }
}
