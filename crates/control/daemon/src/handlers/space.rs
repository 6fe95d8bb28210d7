//! Limiting, measuring and freeing space.

use annal_api::Result;
use annal_api::commands::{
    Collect, Forget, Limits, MeasureSpace, SetHistory, SetPolicy, SetQuota, ShowLimits, Switched,
};
use annal_api::commands::{EstimateForgetting, ForecastPolicy, Freeable, Measured};
use annal_volume::Volume;

use crate::{Context, Handle, Replies};

fn limits(volume: &Volume) -> Limits {
    Limits {
        policy: volume.policy(),
        budget_bytes: volume.budget_bytes(),
        quota_bytes: volume.quota(),
        stored_bytes: volume.status().stored_bytes,
    }
}

impl Handle for ShowLimits {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        replies.send(limits(context.volume));
        Ok(())
    }
}

impl Handle for SetPolicy {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let trashed = context
            .volume
            .writer()?
            .set_policy(self.policy, context.authority(&self.proof))?;
        context.tell_of_trash(trashed, replies)?;
        replies.send(limits(context.volume));
        Ok(())
    }
}

impl Handle for SetQuota {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let paused = context.pause_clients()?;
        let trashed = context
            .volume
            .writer()?
            .set_quota(self.bytes, context.authority(&self.proof))?;
        drop(paused);
        context.tell_of_trash(trashed, replies)?;
        replies.send(limits(context.volume));
        Ok(())
    }
}

impl Handle for SetHistory {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let files = context.files()?;
        let authority = context.authority(&self.proof);
        let (folders, trashed) = files.tools().set_history(
            &context.caller,
            &self.path,
            self.off,
            self.glob.as_deref(),
            authority,
        )?;
        context.tell_of_trash(trashed, replies)?;
        replies.send(Switched {
            folders,
            is_put_off: trashed.is_some(),
        });
        Ok(())
    }
}

impl Handle for Forget {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        context.slot_of(&self.proof)?;
        let paused = context.pause_clients()?;
        let forgotten = context.files()?.erase(
            &context.caller,
            &self.path,
            &self.what,
            &mut replies.progress_bar(),
        )?;
        drop(paused);
        replies.send(forgotten);
        Ok(())
    }
}

impl Handle for Collect {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        if self.dry_run {
            replies.send(context.volume.forecast(None)?.collected);
            return Ok(());
        }
        let writer = context.volume.writer()?;
        if self.trusts_clock {
            context.slot_of(&self.proof)?;
            writer.trust_clock()?;
        }
        let collected = writer.collect(&mut replies.progress_bar())?;
        replies.send(collected);
        Ok(())
    }
}

impl Handle for MeasureSpace {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let used = context.files()?.space_use(&context.caller, &self.path)?;
        replies.send(Measured {
            used,
            trash: context.volume.trash()?,
        });
        Ok(())
    }
}

impl Handle for ForecastPolicy {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        replies.send(context.volume.forecast(self.0)?);
        Ok(())
    }
}

impl Handle for EstimateForgetting {
    fn handle(self, context: &Context, replies: &Replies<Self::Reply>) -> Result<()> {
        let bytes = context.files()?.estimate_erasure(&self.path, &self.what)?;
        replies.send(Freeable { bytes });
        Ok(())
    }
}
