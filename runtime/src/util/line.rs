//! A queue whose members can join and leave anywhere, and that allocates only to grow.

use slab::Slab;

/// The most places that an empty line keeps.
const KEPT: usize = 1024;

/// A member of a [`Line`], until it is [removed](Line::remove).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ticket(u32);

struct Member<T> {
    value: T,
    /// Those ahead of it and behind it. `None` once it has stepped out.
    neighbours: Option<(Option<Ticket>, Option<Ticket>)>,
}

pub(crate) struct Line<T> {
    members: Slab<Member<T>>,
    first: Option<Ticket>,
    last: Option<Ticket>,
}

impl<T> Default for Line<T> {
    fn default() -> Line<T> {
        Line { members: Slab::new(), first: None, last: None }
    }
}

impl<T> Line<T> {
    #[inline]
    pub(crate) fn first(&self) -> Option<Ticket> {
        self.first
    }

    #[inline]
    pub(crate) fn last(&self) -> Option<Ticket> {
        self.last
    }

    #[inline]
    pub(crate) fn ahead_of(&self, ticket: Ticket) -> Option<Ticket> {
        self.members[ticket.0 as usize].neighbours?.0
    }

    #[inline]
    pub(crate) fn behind(&self, ticket: Ticket) -> Option<Ticket> {
        self.members[ticket.0 as usize].neighbours?.1
    }

    #[inline]
    pub(crate) fn value(&mut self, ticket: Ticket) -> &mut T {
        &mut self.members[ticket.0 as usize].value
    }

    /// Adds a member right behind `ahead`, or else first.
    #[inline]
    pub(crate) fn insert(&mut self, ahead: Option<Ticket>, value: T) -> Ticket {
        let behind = ahead.map_or(self.first, |ahead| self.behind(ahead));
        let key = self.members.insert(Member { value, neighbours: Some((ahead, behind)) });
        let ticket = Ticket(key.try_into().expect("so many waiters would not fit in memory"));
        *self.link_behind(ahead) = Some(ticket);
        *self.link_ahead_of(behind) = Some(ticket);
        ticket
    }

    /// Takes a member out of the order. Its ticket and its value stay.
    #[inline]
    pub(crate) fn step_out(&mut self, ticket: Ticket) {
        if let Some((ahead, behind)) = self.members[ticket.0 as usize].neighbours.take() {
            *self.link_behind(ahead) = behind;
            *self.link_ahead_of(behind) = ahead;
        }
    }

    #[inline]
    pub(crate) fn remove(&mut self, ticket: Ticket) -> T {
        self.step_out(ticket);
        let member = self.members.remove(ticket.0 as usize);
        if self.members.is_empty() && self.members.capacity() > KEPT {
            self.members = Slab::new();
        }
        member.value
    }

    #[inline]
    fn link_behind(&mut self, member: Option<Ticket>) -> &mut Option<Ticket> {
        let Some(Ticket(key)) = member else { return &mut self.first };
        &mut self.members[key as usize].neighbours.as_mut().expect("it is in line").1
    }

    #[inline]
    fn link_ahead_of(&mut self, member: Option<Ticket>) -> &mut Option<Ticket> {
        let Some(Ticket(key)) = member else { return &mut self.last };
        &mut self.members[key as usize].neighbours.as_mut().expect("it is in line").0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::iter::successors;

    #[test]
    fn it_keeps_the_order_of_a_list() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut line, mut model, mut outside) = (Line::default(), Vec::new(), Vec::new());
        for value in 0..20_000 {
            let at = random.usize(..=model.len());
            match random.u8(..4) {
                0 | 1 if model.len() < 20 => {
                    let ahead = model[..at].last().map(|&(ticket, _)| ticket);
                    model.insert(at, (line.insert(ahead, value), value));
                }
                2 if at < model.len() => {
                    outside.push(model.remove(at));
                    line.step_out(outside[outside.len() - 1].0);
                }
                _ => {
                    let leaving =
                        outside.pop().or_else(|| (at < model.len()).then(|| model.remove(at)));
                    leaving.into_iter().for_each(|(it, value)| assert_eq!(line.remove(it), value));
                }
            }
            let tickets = || model.iter().map(|&(ticket, _)| ticket);
            assert!(successors(line.first(), |&it| line.behind(it)).eq(tickets()));
            assert!(successors(line.last(), |&it| line.ahead_of(it)).eq(tickets().rev()));
        }
    }

    #[test]
    fn it_gives_up_the_room_of_a_crowd() {
        let mut line = Line::default();
        let crowd = Vec::from_iter((0..2 * KEPT).map(|_| line.insert(line.last(), ())));
        crowd.into_iter().for_each(|ticket| line.remove(ticket));
        assert_eq!(line.members.capacity(), 0);
    }
}
