//! Before a collective moves data, its ranks check that they make the same call.
//!
//! Headers go up a tree, where each rank compares its children's with its own, and the all-clear
//! comes back down. Small notes can ride along, which every rank then gets.

use super::header::Header;
use super::message::Message;
use super::messenger::Messenger;
use super::traffic::Kind;
use super::transport::Group;
use crate::error::Result;

/// Children of each rank. Small groups agree in two hops, and 4,000 ranks in six.
const FAN: usize = 16;

/// Returns once every rank of the group has come with the same header. If each brings a note, it
/// gives them all, in rank order.
pub(super) fn agree(
    messenger: &mut dyn Messenger,
    header: &Header,
    group: &Group,
    note: Option<Vec<u8>>,
) -> Result<Vec<Vec<u8>>> {
    let call = &header.call;
    let bytes = call.len() + 3 * size_of::<u64>() + note.as_ref().map_or(0, Vec::len);
    messenger.count(Kind::Header, bytes);
    let (parent, children) = family(group.me, group.ranks.len());
    let mut notes = Vec::from_iter(note);
    for child in children.iter().map(|&child| group.ranks[child]) {
        let got = messenger.recv(call, child, &|message| matches!(message, Message::Header(..)))?;
        if let Message::Header(theirs, more) = got.message {
            header.compare(group.ranks[group.me], &theirs, child)?;
            notes.extend(more);
        }
    }
    if let Some(parent) = parent.map(|parent| group.ranks[parent]) {
        messenger.send(
            parent,
            Message::Header(header.clone(), std::mem::take(&mut notes)),
            vec![],
        )?;
        let got = messenger.recv(call, parent, &|message| matches!(message, Message::Agreed(_)))?;
        if let Message::Agreed(all) = got.message {
            notes = all;
        }
    }
    for &child in children.iter().rev() {
        messenger.send(group.ranks[child], Message::Agreed(notes.clone()), vec![])?;
    }
    Ok(notes)
}

/// The parent and children of a rank, in a tree whose subtrees are runs of consecutive ranks.
fn family(me: usize, size: usize) -> (Option<usize>, Vec<usize>) {
    let mut children = Vec::new();
    let mut stride = 1;
    while stride < size {
        let above = me % (stride * FAN);
        if above != 0 {
            return (Some(me - above), children);
        }
        children.extend((me + stride..size.min(me + stride * FAN)).step_by(stride));
        stride *= FAN;
    }
    (None, children)
}
