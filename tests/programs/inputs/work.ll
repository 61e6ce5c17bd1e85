; A loop with a load and a call.
declare i32 @weigh(i32)

define i32 @total(i32* %values, i64 %count) {
entry:
  br label %loop
loop:
  %index = phi i64 [ 0, %entry ], [ %next, %loop ]
  %sum = phi i32 [ 0, %entry ], [ %more, %loop ]
  %place = getelementptr i32, i32* %values, i64 %index
  %value = load i32, i32* %place
  %weight = call i32 @weigh(i32 %value)
  %more = add i32 %sum, %weight
  %next = add i64 %index, 1
  %done = icmp eq i64 %next, %count
  br i1 %done, label %end, label %loop
end:
  ret i32 %more
}
