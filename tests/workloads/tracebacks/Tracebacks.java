import java.util.StringJoiner;

/** Prints its own traceback before each hit of stamp(), as a line of JSON. It ends when its input does. */
public class Tracebacks {
    static final StackWalker WALKER = StackWalker.getInstance(StackWalker.Option.SHOW_HIDDEN_FRAMES);
    static long hits;

    static native void stamp(long number);

    /** Returns the hit's number. The caller makes the hit, in the same line. */
    static long report(String what) {
        StringJoiner frames = new StringJoiner(",");
        Object[] all = WALKER.walk(stream -> stream.skip(1).toArray());
        for (int i = all.length - 1; i >= 0; i--) {
            StackWalker.StackFrame frame = (StackWalker.StackFrame) all[i];
            String name = frame.getClassName().replaceAll("/0x.*", "") + "." + frame.getMethodName();
            frames.add("[\"" + name + "\",\"\"," + Math.max(frame.getLineNumber(), 0) + "]");
        }
        System.out.println("{\"number\":" + ++hits + ",\"what\":\"" + what + "\",\"frames\":[" + frames + "]}");
        return hits;
    }

    interface Item {
        void price(String what);
    }

    static class Book implements Item {
        public void price(String what) {
            tax(what);
        }
    }

    static class Pen implements Item {
        public void price(String what) {
            tax(what);
        }
    }

    static void tax(String what) {
        stamp(what == null ? 0 : report(what));
    }

    static void checkout(Item item, String what) {
        item.price(what);
    }

    static void shop(Item item, String what) {
        for (int turn = 1; turn <= 200_000; turn++) {
            checkout(item, turn % 20_000 == 1 ? what : null);
        }
    }

    public static void reflected() {
        tax("reflection");
    }

    public static void main(String[] arguments) throws Exception {
        System.load(arguments[0]);
        for (int round = 0; round < 4; round++) {
            shop(new Book(), "compiled in turn");
        }
        // A second kind of item undoes what the compiler had assumed.
        shop(new Pen(), "compiled again");
        Tracebacks.class.getMethod("reflected").invoke(null);
        Thread thread = new Thread(() -> shop(new Pen(), "thread"));
        thread.start();
        thread.join();
        System.out.println("done");
        System.in.read();
    }
}
