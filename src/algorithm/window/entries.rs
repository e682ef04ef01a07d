//! How a window stores its entries: the newest inline, and the closed ones in a ring buffer that is
//! touched only when an entry closes or expires.
//!
//! A closed entry holds the exact time of its last charge and a running total, so that what has
//! expired and how long to wait are each a binary search, however long the log is. It is one word,
//! of the time's low 40 bits and the total's low 24, or two if the period or the usage needs more.

use std::collections::VecDeque;

use crate::model::Limit;

const TOTAL_BITS: u32 = 24;
const TOTAL_MASK: u64 = (1 << TOTAL_BITS) - 1;
const TIME_MASK: u64 = u64::MAX >> TOTAL_BITS;

pub(crate) struct Log {
    pub(super) period: u64,
    /// The sum of all entries, live or not. 0 if there are none.
    pub(super) used: u64,
    /// The times of the first and last entries, or 0 if there are none.
    pub(super) oldest: u64,
    pub(super) newest: u64,
    /// The running total before the first entry. Totals wrap.
    base: u64,
    /// Every entry but the newest, oldest first.
    closed: VecDeque<u64>,
    pub(super) count: u32,
    /// Whether a closed entry takes two words: its time, and then its total.
    is_wide: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) time: u64,
    /// The sum of this entry and all earlier ones.
    pub(super) sum: u64,
}

impl Log {
    #[inline]
    pub(super) fn empty(limit: Limit) -> Self {
        let Limit { period, count, .. } = limit;
        let (closed, is_wide) = (VecDeque::new(), period > TIME_MASK / 2);
        Self { period, used: 0, oldest: 0, newest: 0, base: 0, closed, count, is_wide }
    }

    #[inline]
    fn closed_len(&self) -> usize {
        self.closed.len() >> u32::from(self.is_wide)
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.closed_len() + usize::from(self.used > 0)
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Entry {
        if index >= self.closed_len() {
            Entry { time: self.newest, sum: self.used }
        } else if self.is_wide {
            Entry {
                time: self.closed[2 * index],
                sum: self.closed[2 * index + 1].wrapping_sub(self.base),
            }
        } else {
            let word = self.closed[index];
            let age = self.newest.wrapping_sub(word >> TOTAL_BITS) & TIME_MASK;
            Entry { time: self.newest - age, sum: word.wrapping_sub(self.base) & TOTAL_MASK }
        }
    }

    #[inline]
    pub(super) fn sum_before(&self, index: usize) -> u64 {
        index.checked_sub(1).map_or(0, |last| self.get(last).sum)
    }

    /// The first index from `start` on whose entry is not `is_before`, or the length.
    pub(super) fn search(&self, start: usize, is_before: impl Fn(Entry) -> bool) -> usize {
        let (mut low, mut high) = (start, self.len());
        while low < high {
            // Under steady traffic the answer is the first candidate.
            let middle = if low == start { low } else { low.midpoint(high) };
            if is_before(self.get(middle)) { low = middle + 1 } else { high = middle }
        }
        low
    }

    /// Adds `amount` at `time`, which is not before `newest`. Unless `merges`, it is a new entry.
    #[inline]
    pub(super) fn push(&mut self, time: u64, amount: u64, merges: bool) {
        self.widen_for(amount);
        if self.used > 0 && !merges {
            self.insert_closed(self.closed_len(), Entry { time: self.newest, sum: self.used });
        }
        if self.closed.is_empty() {
            self.oldest = time;
        }
        (self.newest, self.used) = (time, self.used + amount);
    }

    /// Drops the first `count` entries.
    pub(super) fn drop_front(&mut self, count: usize) {
        if count >= self.len() {
            *self =
                Self::empty(Limit { period: self.period, count: self.count, burst: self.count });
            return;
        }
        let dropped = self.sum_before(count);
        self.oldest = self.get(count).time;
        self.closed.drain(..count << u32::from(self.is_wide));
        (self.base, self.used) = (self.base.wrapping_add(dropped), self.used - dropped);
        if self.closed.capacity() > 8 * (self.closed.len() + 1) {
            self.closed.shrink_to_fit();
        }
    }

    /// Inserts an empty entry before the one at `index`.
    pub(super) fn insert(&mut self, index: usize, time: u64) {
        self.insert_closed(index, Entry { time, sum: self.sum_before(index) });
        self.oldest = self.oldest.min(time);
    }

    #[inline]
    fn insert_closed(&mut self, index: usize, Entry { time, sum }: Entry) {
        let total = self.base.wrapping_add(sum);
        if self.is_wide {
            self.closed.insert(2 * index, time);
            self.closed.insert(2 * index + 1, total);
        } else if index == self.closed.len() {
            self.closed.push_back(time << TOTAL_BITS | total & TOTAL_MASK);
        } else {
            self.closed.insert(index, time << TOTAL_BITS | total & TOTAL_MASK);
        }
    }

    /// Adds `change` to the entry at `index`, and removes the entry if that empties it.
    pub(super) fn adjust(&mut self, index: usize, change: i64) {
        self.widen_for(change.max(0).cast_unsigned());
        let closed_len = self.closed_len();
        let is_emptied = self.get(index).sum.wrapping_add_signed(change) == self.sum_before(index);
        // Only differences between totals matter, so it shifts those on the shorter side.
        let (shifted, shift) =
            if index < closed_len / 2 { (0..index, -change) } else { (index..closed_len, change) };
        if index < closed_len / 2 {
            self.base = self.base.wrapping_add_signed(shift);
        }
        for index in shifted {
            let (offset, mask) =
                if self.is_wide { (2 * index + 1, u64::MAX) } else { (index, TOTAL_MASK) };
            let word = &mut self.closed[offset];
            *word = *word & !mask | word.wrapping_add_signed(shift) & mask;
        }
        self.used = self.used.wrapping_add_signed(change);
        if is_emptied {
            self.remove(index);
        }
    }

    fn remove(&mut self, index: usize) {
        let Some(last_closed) = self.closed_len().checked_sub(1) else { return self.drop_front(1) };
        if index > last_closed {
            self.newest = self.get(last_closed).time;
        }
        let (index, width) = (index.min(last_closed), 1 + usize::from(self.is_wide));
        self.closed.drain(index * width..(index + 1) * width);
        self.oldest = self.get(0).time;
    }

    #[inline]
    fn widen_for(&mut self, amount: u64) {
        if self.used + amount > TOTAL_MASK && !self.is_wide {
            self.widen();
        }
    }

    #[cold]
    fn widen(&mut self) {
        let entries = (0..self.closed_len()).map(|index| self.get(index));
        self.closed = entries.flat_map(|entry| [entry.time, entry.sum]).collect();
        (self.base, self.is_wide) = (0, true);
    }
}
