; The thread pool and the loop over a program's steps. It needs only pthreads, and is an object file of its own.
;
; The calling thread runs the steps in order. For a parallel step it publishes a job under a new epoch, and every
; thread claims its own part by advancing that part's claim to the epoch. The caller also claims whatever is still
; free, so a sleeping or descheduled worker delays nothing. A successful claim proves that the job is still open.
; A caller that finds the pool busy runs its program alone.
;
; runtime/pool.py allocates %Pool, followed by one %Member a thread. Fields that different threads write lie in
; different cache lines.

; epoch, step, bases, threads | parts done | busy | sleepers, stop | mutex | condition
%Pool = type { i64, ptr, ptr, i64, [4 x i64], i64, [7 x i64], i64, [7 x i64], i64, i64, [6 x i64], [20 x i64], [20 x i64] }
; claim | pool, number, scratch, thread
%Member = type { i64, [7 x i64], ptr, i64, ptr, i64, [4 x i64] }
; kernel(bases, references, first task, end task, scratch), references, tasks, most parts worth making
%Step = type { ptr, ptr, i64, i64 }

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
declare i64 @llvm.umin.i64(i64, i64)

define internal ptr @member(ptr %pool, i64 %number) {
  %first = getelementptr %Pool, ptr %pool, i64 1
  %member = getelementptr %Member, ptr %first, i64 %number
  ret ptr %member
}

; One turn of a waiting loop. Now and then it gives way, in case the awaited thread needs this core.
define internal void @wait(i64 %turn) {
  call void @pause()
  %low = and i64 %turn, 255
  %due = icmp eq i64 %low, 255
  br i1 %due, label %yield, label %end
yield:
  call i32 @sched_yield()
  br label %end
end:
  ret void
}

define internal void @wake(ptr %pool) {
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 12
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 13
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}

; Runs part %number of the job of %epoch, unless another thread has claimed it.
define internal void @take(ptr %pool, i64 %number, i64 %epoch, ptr %scratch) {
  %claim = call ptr @member(ptr %pool, i64 %number)
  %previous = sub i64 %epoch, 1
  %swap = cmpxchg ptr %claim, i64 %previous, i64 %epoch acq_rel acquire
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %read, label %end
read:
  %step.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %step = load ptr, ptr %step.at
  %bases.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %bases = load ptr, ptr %bases.at
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %threads = load i64, ptr %threads.at
  %fields = load %Step, ptr %step
  %most = extractvalue %Step %fields, 3
  %parts = call i64 @llvm.umin.i64(i64 %threads, i64 %most)
  %exists = icmp ult i64 %number, %parts
  br i1 %exists, label %work, label %report
work:
  %kernel = extractvalue %Step %fields, 0
  %references = extractvalue %Step %fields, 1
  %tasks = extractvalue %Step %fields, 2
  %before = mul i64 %tasks, %number
  %after = add i64 %before, %tasks
  %first = udiv i64 %before, %parts
  %last = udiv i64 %after, %parts
  call i32 %kernel(ptr %bases, ptr %references, i64 %first, i64 %last, ptr %scratch)
  br label %report
report:
  %done = getelementptr %Pool, ptr %pool, i64 0, i32 5
  atomicrmw add ptr %done, i64 1 acq_rel
  br label %end
end:
  ret void
}

define internal ptr @worker(ptr %self) {
entry:
  %pool.at = getelementptr %Member, ptr %self, i64 0, i32 2
  %pool = load ptr, ptr %pool.at
  %number.at = getelementptr %Member, ptr %self, i64 0, i32 3
  %number = load i64, ptr %number.at
  %scratch.at = getelementptr %Member, ptr %self, i64 0, i32 4
  %scratch = load ptr, ptr %scratch.at
  %sleepers = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %stop = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 12
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 13
  br label %poll
poll:
  %seen = phi i64 [ 0, %entry ], [ %epoch, %work ], [ %seen, %spin ], [ %seen, %awake ]
  %turn = phi i64 [ 0, %entry ], [ 0, %work ], [ %next, %spin ], [ 0, %awake ]
  %epoch = load atomic i64, ptr %pool acquire, align 8
  %same = icmp eq i64 %epoch, %seen
  br i1 %same, label %spin, label %work
work:
  call void @take(ptr %pool, i64 %number, i64 %epoch, ptr %scratch)
  br label %poll
spin:
  call void @wait(i64 %turn)
  %next = add i64 %turn, 1
  ; Long enough to span the Python between two steps of a training loop.
  %patient = icmp ult i64 %next, 16384
  br i1 %patient, label %poll, label %sleep
sleep:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  %latest = load atomic i64, ptr %pool seq_cst, align 8
  %stopping = load atomic i64, ptr %stop seq_cst, align 8
  %quiet = icmp eq i64 %latest, %seen
  %running = icmp eq i64 %stopping, 0
  %idle = and i1 %quiet, %running
  br i1 %idle, label %block, label %awake
block:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %awake
awake:
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br i1 %running, label %poll, label %end
end:
  ret ptr null
}

define internal void @share(ptr %pool, ptr %step, ptr %bases, ptr %scratch) {
entry:
  %step.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  store ptr %step, ptr %step.at
  %bases.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store ptr %bases, ptr %bases.at
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %threads = load i64, ptr %threads.at
  %done = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %previous = atomicrmw add ptr %pool, i64 1 seq_cst
  %epoch = add i64 %previous, 1
  %all = mul i64 %epoch, %threads
  %sleepers.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %sleepers = load atomic i64, ptr %sleepers.at seq_cst, align 8
  %awake = icmp eq i64 %sleepers, 0
  br i1 %awake, label %claim, label %alarm
alarm:
  call void @wake(ptr %pool)
  br label %claim
claim:
  %number = phi i64 [ 0, %entry ], [ 0, %alarm ], [ %following, %claim ]
  call void @take(ptr %pool, i64 %number, i64 %epoch, ptr %scratch)
  %following = add i64 %number, 1
  %more = icmp ult i64 %following, %threads
  br i1 %more, label %claim, label %poll
poll:
  %turn = phi i64 [ 0, %claim ], [ %next, %spin ]
  %finished = load atomic i64, ptr %done acquire, align 8
  %complete = icmp eq i64 %finished, %all
  br i1 %complete, label %end, label %spin
spin:
  call void @wait(i64 %turn)
  %next = add i64 %turn, 1
  br label %poll
end:
  ret void
}

; Runs %count steps. Returns 0, or 1 + the number of the step whose check failed; its value is then in %scratch.
define i64 @gradkiln_run(ptr %pool, ptr %steps, i64 %count, ptr %bases, ptr %scratch) {
entry:
  %busy = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %was = atomicrmw xchg ptr %busy, i64 1 acquire
  %owner = icmp eq i64 %was, 0
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %threads = load i64, ptr %threads.at
  %available = select i1 %owner, i64 %threads, i64 1
  br label %test
test:
  %number = phi i64 [ 0, %entry ], [ %following, %parallel ], [ %following, %alone ]
  %following = add i64 %number, 1
  %more = icmp ult i64 %number, %count
  br i1 %more, label %choose, label %leave
choose:
  %step = getelementptr %Step, ptr %steps, i64 %number
  %fields = load %Step, ptr %step
  %most = extractvalue %Step %fields, 3
  %parts = call i64 @llvm.umin.i64(i64 %available, i64 %most)
  %shared = icmp ugt i64 %parts, 1
  br i1 %shared, label %parallel, label %alone
parallel:
  call void @share(ptr %pool, ptr %step, ptr %bases, ptr %scratch)
  br label %test
alone:
  %kernel = extractvalue %Step %fields, 0
  %references = extractvalue %Step %fields, 1
  %tasks = extractvalue %Step %fields, 2
  %status = call i32 %kernel(ptr %bases, ptr %references, i64 0, i64 %tasks, ptr %scratch)
  %passed = icmp eq i32 %status, 0
  br i1 %passed, label %test, label %leave
leave:
  %result = phi i64 [ 0, %test ], [ %following, %alone ]
  br i1 %owner, label %release, label %end
release:
  store atomic i64 0, ptr %busy release, align 8
  br label %end
end:
  ret i64 %result
}

; Sets up a zeroed pool for %wanted threads, the caller among them. Worker n gets the nth %size bytes of %scratch.
; If the system refuses a thread, the pool makes do with those it has.
define void @gradkiln_start(ptr %pool, i64 %wanted, ptr %scratch, i64 %size) {
entry:
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 12
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 13
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  br label %test
test:
  %number = phi i64 [ 1, %entry ], [ %following, %create ]
  %area = phi ptr [ %scratch, %entry ], [ %next.area, %create ]
  %more = icmp ult i64 %number, %wanted
  br i1 %more, label %create, label %end
create:
  %member = call ptr @member(ptr %pool, i64 %number)
  %pool.at = getelementptr %Member, ptr %member, i64 0, i32 2
  store ptr %pool, ptr %pool.at
  %number.at = getelementptr %Member, ptr %member, i64 0, i32 3
  store i64 %number, ptr %number.at
  %scratch.at = getelementptr %Member, ptr %member, i64 0, i32 4
  store ptr %area, ptr %scratch.at
  %thread = getelementptr %Member, ptr %member, i64 0, i32 5
  %error = call i32 @pthread_create(ptr %thread, ptr null, ptr @worker, ptr %member)
  %following = add i64 %number, 1
  %next.area = getelementptr i8, ptr %area, i64 %size
  %started = icmp eq i32 %error, 0
  br i1 %started, label %test, label %end
end:
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  store i64 %number, ptr %threads.at
  ret void
}

; Ends the workers and waits for them.
define void @gradkiln_stop(ptr %pool) {
entry:
  %stop = getelementptr %Pool, ptr %pool, i64 0, i32 10
  store atomic i64 1, ptr %stop seq_cst, align 8
  call void @wake(ptr %pool)
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %threads = load i64, ptr %threads.at
  br label %test
test:
  %number = phi i64 [ 1, %entry ], [ %following, %join ]
  %more = icmp ult i64 %number, %threads
  br i1 %more, label %join, label %end
join:
  %member = call ptr @member(ptr %pool, i64 %number)
  %thread.at = getelementptr %Member, ptr %member, i64 0, i32 5
  %thread = load i64, ptr %thread.at
  call i32 @pthread_join(i64 %thread, ptr null)
  %following = add i64 %number, 1
  br label %test
end:
  ret void
}
